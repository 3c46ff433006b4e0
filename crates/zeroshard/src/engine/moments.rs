//! The optimizer's state as a script sees it. One rank may read it, and all must write.

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Floats, MOMENTS};

use super::Engine;
use super::state::floats;
use crate::error::{Error, Result};
use crate::schedule::Query;

const CALL: &str = "a write to the optimizer's state";

impl Engine {
    /// For each parameter, the updates that it has had and the names of its moments.
    pub fn moments(&self) -> Vec<(u64, &'static [&'static str])> {
        let names = |param| self.updater(param).map_or(&[][..], |updater| updater.moments());
        self.progress
            .counts
            .iter()
            .enumerate()
            .map(|(param, &count)| (count, names(param)))
            .collect()
    }

    /// The whole of one moment.
    pub async fn read_moment(&self, param: usize, name: &str) -> Result<Vec<f32>> {
        let query = Query::Moment(param, number_of(name)?);
        let answers = self.driver().query(self.id, query).await?;
        Ok(answers.iter().flat_map(|(_, piece)| floats(piece)).collect())
    }

    /// What each owner of `param` has under `name` in the front end's own optimizer, in the order of
    /// their pieces. With no name they give an outline.
    pub async fn read_foreign(&self, param: usize, name: Option<String>) -> Result<Vec<Vec<u8>>> {
        let answers = self.driver().query(self.id, Query::Foreign(param, name)).await?;
        Ok(answers.into_iter().map(|(_, bytes)| bytes).filter(|bytes| !bytes.is_empty()).collect())
    }

    /// Checks that all ranks are about to write the same to that optimizer's state of `param`.
    pub async fn check_foreign_write(&self, param: usize, hash: i64) -> Result<()> {
        self.note_write();
        let what = format!("state of {}", self.layout.params[param].name);
        check_alike(&self.together(CALL).share(&(param, 0_usize, hash as u64)).await?, &what)
    }

    /// Replaces one moment by `whole`, which every rank must give alike.
    pub async fn write_moment(&self, param: usize, name: &str, whole: Floats<'_>) -> Result<()> {
        let (number, spec) = (number_of(name)?, &self.layout.params[param]);
        let all = self.together(CALL).share(&(param, number, xxh3_64(whole.bytes()))).await?;
        check_alike(&all, &format!("{name} of {}", spec.name))?;
        if whole.numel() != spec.numel() {
            return Err(Error::Usage(format!(
                "{name} of {} has {} elements, but the parameter has {}; give it that shape",
                spec.name,
                whole.numel(),
                spec.numel()
            )));
        }
        self.write(param, MOMENTS[number], whole).await
    }

    /// Sets some parameters' counts of updates. `None` resets one, with its moments. Every rank must
    /// call it alike.
    pub async fn set_counts(&mut self, counts: &[(usize, Option<u64>)]) -> Result<()> {
        check_alike(&self.together(CALL).share(&counts.to_vec()).await?, "state")?;
        for &(param, count) in counts {
            let bucket = self.layout.places[param].bucket;
            self.execute(async |executor| executor.activate(bucket)).await?;
            self.progress.counts[param] = count.unwrap_or(0);
            let names = self.updater(param).map_or(&[][..], |updater| updater.moments());
            for name in if count.is_none() { names } else { &[] } {
                let zeros = vec![0.0f32; self.own_range(param).len()];
                self.write_piece(param, name, zeros.as_slice().into()).await?;
            }
        }
        Ok(())
    }
}

fn number_of(name: &str) -> Result<usize> {
    let number = MOMENTS.iter().position(|known| *known == name);
    number.ok_or_else(|| Error::Usage(format!("no built-in optimizer keeps {name}")))
}

fn check_alike<T: PartialEq>(writes: &[T], what: &str) -> Result<()> {
    match writes.iter().position(|write| *write != writes[0]) {
        None => Ok(()),
        Some(other) => Err(Error::Usage(format!(
            "rank 0 and rank {other} changed the optimizer's {what} differently, but there is one \
             state for all ranks; make the same change on every rank"
        ))),
    }
}
