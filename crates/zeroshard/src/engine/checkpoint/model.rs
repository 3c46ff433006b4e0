//! Writing the whole model out, one parameter at a time.

use std::path::{Path, PathBuf};

use zeroshard_kernels::Dtype;

use crate::checkpoint::{Extras, ModelFile, Progress, Source};
use crate::engine::Engine;
use crate::error::Result;
use crate::store::MASTER;

const CALL: &str = "save_model";

impl Engine {
    /// Writes the weights in `dtype` to `folder`, as an export of a checkpoint with rank 0's `extras`
    /// would, and returns their path on rank 0. Every rank must call it.
    ///
    /// A parameter that no key stands for is left out.
    pub async fn save_model(
        &self,
        folder: &Path,
        dtype: Dtype,
        extras: &Extras<'_>,
    ) -> Result<Option<PathBuf>> {
        self.check_replicas(CALL).await?;
        let together = self.together(CALL);
        let params = self.layout.params.iter().map(|param| (&*param.name, Some(&*param.shape)));
        let created = (self.world.rank() == 0)
            .then(|| ModelFile::create(folder, dtype, params, extras, &Progress::default()));
        let (mut file, sources) = together.succeed(created.transpose()).await?.unzip();
        let sources = sources.unwrap_or_default();
        let order: Vec<Option<usize>> = together
            .on_rank_0(|| {
                let param = |source: &Source<'_>| match source {
                    Source::Param(param) => Some(*param),
                    Source::Buffer(_) => None,
                };
                Ok(sources.iter().map(param).collect())
            })
            .await?;
        for (at, param) in order.into_iter().enumerate() {
            let whole = match param {
                Some(param) => self.read(CALL, param, MASTER).await?,
                None => Vec::new(),
            };
            let written = file.as_mut().map_or(Ok(()), |file| match sources[at] {
                Source::Buffer(buffer) => file.write_buffer(buffer),
                Source::Param(param) => {
                    file.write(&self.layout.params[param].name, whole[..].into())
                }
            });
            together.succeed(written).await?;
        }
        together.succeed(file.map(|file| file.finish(&extras.files)).transpose()).await
    }
}
