//! Models that are named as on the Hugging Face hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use crate::pretrained::{fine_tune, results};
use crate::support::Sandbox;
use crate::tiny_model::TinyModel;

const COMMIT: &str = "abababababababababababababababababababab";

fn train(sandbox: &Sandbox, model: &str) -> Command {
    sandbox.command(&format!("train text.txt --model {model} --steps 3 --seq-len 8 --ranks 1"))
}

/// Gives the address of a hub on loopback, which has the files of `folder` but withholds one.
fn serve(folder: PathBuf, withheld: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            let name = request.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let (status, body) = match fs::read(folder.join(name)) {
                _ if name == withheld => ("403 Forbidden", Vec::new()),
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound", Vec::new()),
            };
            let head = format!(
                "HTTP/1.1 {status}\r\nX-Repo-Commit: {COMMIT}\r\nETag: \"{name}\"\r\n\
                 Content-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            stream.write_all(head.as_bytes()).unwrap();
            if request.starts_with("GET") {
                stream.write_all(&body).unwrap();
            }
        }
    });
    address
}

#[test]
fn a_download_warns_of_a_withheld_file_but_not_of_absent_ones() {
    let sandbox = Sandbox::new();
    TinyModel { shards: 2, ..TinyModel::plain() }.write(&sandbox, "model");
    let hub = serve(sandbox.path("model"), "chat_template.jinja");
    let online = [("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &hub), ("NO_PROXY", "127.0.0.1")];
    let run = sandbox.finish(train(&sandbox, "owner/tiny").envs(online));
    let warnings = Vec::from_iter(run.stderr.lines().filter(|line| line.contains("download")));
    assert!(matches!(warnings[..], [only] if only.contains("chat_template.jinja")), "{warnings:?}");
    assert_eq!(run.results(), sandbox.finish(&mut train(&sandbox, "model")).results());
}

#[test]
fn a_name_is_found_in_the_cache_when_offline() {
    let sandbox = Sandbox::new();
    sandbox.write("hub/models--owner--tiny/refs/main", COMMIT);
    TinyModel { shards: 2, ..TinyModel::plain() }
        .write(&sandbox, &format!("hub/models--owner--tiny/snapshots/{COMMIT}"));
    assert_eq!(fine_tune(&sandbox, "owner/tiny").results(), results(&TinyModel::plain()));
}
