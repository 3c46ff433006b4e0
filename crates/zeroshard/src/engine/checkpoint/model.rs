//! Writing the whole model out, one parameter at a time.

use std::path::{Path, PathBuf};

use zeroshard_kernels::Dtype;

use crate::checkpoint::{Extras, ModelFile, Progress, Source};
use crate::engine::Engine;
use crate::error::Result;
use crate::executor::Slot;

const CALL: &str = "save_model";

impl Engine {
    /// Writes the weights in `dtype` to `folder`, as an export of a checkpoint with rank 0's `extras`
    /// would, and returns their path on rank 0. Every rank must call it.
    ///
    /// A parameter that no key stands for is left out.
    pub fn save_model(
        &self,
        folder: &Path,
        dtype: Dtype,
        extras: &Extras<'_>,
    ) -> Result<Option<PathBuf>> {
        let params = self.layout.params.iter().map(|param| (&*param.name, Some(&*param.shape)));
        let created = (self.world.rank() == 0)
            .then(|| ModelFile::create(folder, dtype, params, extras, &Progress::default()));
        let (mut file, sources) = self.all_succeed(CALL, created.transpose())?.unzip();
        let sources = sources.unwrap_or_default();
        let order: Vec<Option<usize>> = self.on_rank_0(CALL, || {
            let param = |source: &Source<'_>| match source {
                Source::Param(param) => Some(*param),
                Source::Buffer(_) => None,
            };
            Ok(sources.iter().map(param).collect())
        })?;
        for (at, param) in order.into_iter().enumerate() {
            let whole = param.map(|param| self.read(CALL, param, Slot::Weight)).transpose()?;
            let written = file.as_mut().map_or(Ok(()), |file| match sources[at] {
                Source::Buffer(buffer) => file.write_buffer(buffer),
                Source::Param(param) => file
                    .write(&self.layout.params[param].name, whole.unwrap_or_default()[..].into()),
            });
            self.all_succeed(CALL, written)?;
        }
        self.all_succeed(CALL, file.map(|file| file.finish(&extras.files)).transpose())
    }
}
