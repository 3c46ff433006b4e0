//! One CSV file for each curve, with the columns `step` and the curve's name.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{Result, Write};
use std::path::{Path, PathBuf};

use super::Sink;

pub(super) struct CsvFiles {
    folder: PathBuf,
    files: HashMap<String, File>,
}

impl CsvFiles {
    pub fn create(folder: &Path) -> Result<Self> {
        let mut files = Self { folder: folder.into(), files: HashMap::new() };
        files.file("Train/Samples/lr")?;
        Ok(files)
    }

    /// A resumed run goes on in the files that it finds.
    fn file(&mut self, curve: &str) -> Result<&mut File> {
        Ok(match self.files.entry(curve.into()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let path = self.folder.join(curve.replace('/', "_") + ".csv");
                let mut file = File::options().create(true).append(true).open(path)?;
                if file.metadata()?.len() == 0 {
                    writeln!(file, "step,{}", curve.rsplit('/').next().unwrap_or(curve))?;
                }
                place.insert(file)
            }
        })
    }
}

impl Sink for CsvFiles {
    fn write(&mut self, x: u64, points: &[(String, f64)]) -> Result<()> {
        for (curve, y) in points {
            // In one write, so that a kill leaves no half line.
            self.file(curve)?.write_all(format!("{x},{y:?}\n").as_bytes())?;
        }
        Ok(())
    }
}
