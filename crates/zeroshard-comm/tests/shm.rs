//! The shared-memory transport, with ranks as threads.

use std::thread;
use std::time::Duration;

use zeroshard_comm::{Error, Job, Key, Shm, Transport};

const PATIENT: Duration = Duration::from_secs(60);

fn on_ranks<T: Send>(size: usize, body: impl Fn(Shm) -> T + Sync) -> Vec<T> {
    let (key, body) = (Key::random().unwrap(), &body);
    thread::scope(|scope| {
        let start = |rank| {
            scope.spawn(move || body(Shm::connect(Job { key, rank, size }, PATIENT).unwrap()))
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn messages_of_any_length_reach_every_rank() {
    let lens = [0, 1, 248, 249, 1_300_000, 7];
    let message = |rank: usize, round: usize| -> Vec<u8> {
        (0..lens[(rank + round) % lens.len()]).map(|i| (i % 251 + rank) as u8).collect()
    };
    for size in [1, 2, 5] {
        on_ranks(size, |mut shm| {
            for round in 0..lens.len() {
                let got = shm.exchange(&message(shm.rank(), round)).unwrap();
                assert!(got.into_iter().eq((0..size).map(|rank| message(rank, round))));
            }
        });
    }
}

#[test]
fn each_rank_gets_its_own_lane_round_after_round() {
    on_ranks(3, |mut shm| {
        let rank = shm.rank() as u8;
        for round in 0..2000 {
            let round = round as u8;
            shm.outbox()[..9].copy_from_slice(&[0, 1, 2].map(|to| [round, rank, to]).concat());
            shm.all_to_all(3).unwrap();
            (0..3).for_each(|from| assert_eq!(shm.inbox(from), [round, from as u8, rank]));
        }
    });
}

#[test]
fn shared_memory_outlives_its_owner() {
    let kept = on_ranks(2, |mut shm| {
        let mut shared = shm.share(100).unwrap();
        shared.own.bytes_mut().fill(shm.rank() as u8 + 1);
        shared.peers.swap_remove(1 - shm.rank()).unwrap()
    });
    let mut copies = [[0; 100]; 2];
    // SAFETY: the owners have ended.
    kept.iter().zip(&mut copies).for_each(|(peer, copy)| unsafe { peer.read(0, copy) });
    assert_eq!(copies, [[2; 100], [1; 100]]);
}

#[test]
fn two_jobs_at_once_do_not_mix() {
    thread::scope(|scope| {
        for job in 0..2u8 {
            scope.spawn(move || {
                on_ranks(2, |mut shm| assert_eq!(shm.exchange(&[job]).unwrap(), [[job]; 2]))
            });
        }
    });
}

#[test]
fn a_process_without_the_secret_is_not_admitted() {
    let key = Key::random().unwrap();
    let forged = format!("{}-1", key.to_string().split_once('-').unwrap().0).parse().unwrap();
    let connect = |key, rank| Shm::connect(Job { key, rank, size: 2 }, PATIENT);
    thread::scope(|scope| {
        let hub = scope.spawn(|| connect(key, 0).unwrap().exchange(b"a").unwrap());
        assert!(connect(forged, 1).err().unwrap().to_string().contains("refused this rank"));
        connect(key, 1).unwrap().exchange(b"b").unwrap();
        assert_eq!(hub.join().unwrap(), [b"a", b"b"]);
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    let errors = on_ranks(3, |mut shm| {
        let error = (shm.rank() != 1).then(|| shm.barrier().unwrap_err());
        error.map(|error| error.to_string())
    });
    assert_eq!(errors.iter().flatten().collect::<Vec<_>>(), ["rank 1 exited"; 2]);
}

#[test]
fn a_late_rank_is_named_and_learns_why_the_other_gave_up() {
    let gave_up = std::sync::Barrier::new(2);
    on_ranks(2, |mut shm| {
        if shm.rank() == 0 {
            shm.set_timeout(Duration::from_millis(20));
            assert!(matches!(shm.barrier(), Err(Error::Late(ranks, _)) if ranks == [1]));
            shm.abort("too slow");
        }
        gave_up.wait();
        assert_eq!(shm.barrier().unwrap_err().to_string(), "too slow");
    });
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let job = Job { key: Key::random().unwrap(), rank: 0, size: 3 };
    let error = Shm::connect(job, Duration::from_millis(10)).err().unwrap();
    assert_eq!(error.to_string(), "rank 1 and rank 2 did not arrive within 0.01 s");
}
