//! Writing the whole model out, one parameter at a time.

use std::path::{Path, PathBuf};

use zeroshard_kernels::{Dtype, Floats};

use crate::checkpoint::{Extras, ModelFile, Progress, Source};
use crate::engine::Engine;
use crate::error::Result;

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
        let params = self
            .layout
            .params
            .iter()
            .map(|param| (&*param.name, Some((&*param.shape, param.raw.as_ref()))));
        let created = (self.world.rank() == 0)
            .then(|| ModelFile::create(folder, dtype, params, extras, &Progress::default()));
        let (mut file, sources) = together.succeed(created.transpose()).await?.unzip();
        let sources = sources.unwrap_or_default();
        let param = |source: &Source<'_>| match source {
            Source::Param(param) => Some(*param),
            Source::Buffer(..) => None,
        };
        let order: Vec<_> =
            together.on_rank_0(|| Ok(sources.iter().filter_map(param).collect())).await?;
        // The file refuses a weight that is too large for fp16, so it must see the value.
        let sent = if dtype == Dtype::F16 { Dtype::F32 } else { dtype };
        let (mut sources, mut written) = (sources.into_iter(), Ok(()));
        // Writes the buffers up to the next parameter, and then that. A failure waits for the end.
        let mut write = |next: Option<(usize, Vec<u8>)>| {
            let Some(file) = file.as_mut().filter(|_| written.is_ok()) else { return };
            let mut buffers = sources.by_ref().map_while(|source| match source {
                Source::Buffer(buffer, is_cast) => Some((buffer, is_cast)),
                Source::Param(_) => None,
            });
            written = buffers
                .try_for_each(|(buffer, is_cast)| file.write_buffer(buffer, is_cast))
                .and_then(|()| {
                    let Some((param, bytes)) = next else { return Ok(()) };
                    let aligned: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
                    let values = Floats::new(sent, &bytemuck::cast_slice(&aligned)[..bytes.len()]);
                    file.write(&self.layout.params[param].name, values)
                });
        };
        let keep = self.world.rank() == 0;
        self.read_masters(CALL, (&order, sent), keep, |param, bytes| write(Some((param, bytes))))
            .await?;
        write(None);
        together
            .succeed(written.and_then(|()| file.map(|file| file.finish(&extras.files)).transpose()))
            .await
    }
}
