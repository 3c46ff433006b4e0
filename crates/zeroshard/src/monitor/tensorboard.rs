//! TensorBoard's event file: `Event` protocol buffers, each framed as a TFRecord.

use std::fs::File;
use std::io::{Result, Write};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use crc::{CRC_32_ISCSI, Crc};

use super::Sink;

// A field's first byte is its number times 8, plus 0 for a varint, 1 for 8 bytes, 2 for a length
// and bytes, or 5 for 4 bytes.
const EVENT_WALL_TIME: u8 = 8 + 1;
const EVENT_STEP: u8 = 2 * 8;
const EVENT_FILE_VERSION: u8 = 3 * 8 + 2;
const EVENT_SUMMARY: u8 = 5 * 8 + 2;
const SUMMARY_VALUE: u8 = 8 + 2;
const VALUE_TAG: u8 = 8 + 2;
const VALUE_SIMPLE: u8 = 2 * 8 + 5;

pub(super) struct EventFile(File);

impl EventFile {
    /// TensorBoard reads a folder's files in the order of their names, so a resumed run's follows.
    pub fn create(folder: &Path) -> Result<Self> {
        let (seconds, nanos, id) = (now().as_secs(), now().subsec_nanos(), std::process::id());
        let name = format!("events.out.tfevents.{seconds}.{nanos:09}.{id}");
        let mut file = Self(File::create_new(folder.join(name))?);
        file.event(&nested(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        Ok(file)
    }

    fn event(&mut self, fields: &[u8]) -> Result<()> {
        let event = [&[EVENT_WALL_TIME][..], &now().as_secs_f64().to_le_bytes(), fields].concat();
        let len = (event.len() as u64).to_le_bytes();
        self.0.write_all(&[&len[..], &checksum(&len), &event, &checksum(&event)].concat())
    }
}

impl Sink for EventFile {
    fn write(&mut self, x: u64, points: &[(String, f64)]) -> Result<()> {
        let values = points.iter().flat_map(|(curve, y)| {
            let tag = nested(VALUE_TAG, curve.as_bytes());
            nested(SUMMARY_VALUE, &[&tag[..], &[VALUE_SIMPLE], &(*y as f32).to_le_bytes()].concat())
        });
        let summary = nested(EVENT_SUMMARY, &values.collect::<Vec<_>>());
        self.event(&[varint(EVENT_STEP, x), summary].concat())
    }
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn varint(field: u8, mut value: u64) -> Vec<u8> {
    let mut bytes = vec![field];
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&varint(field, bytes.len() as u64), bytes].concat()
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
