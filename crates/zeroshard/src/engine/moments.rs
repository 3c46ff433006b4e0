//! The state of our own optimizers as a script sees it. One rank may read it, and all must write.

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Floats, MOMENTS};

use super::Engine;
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
        Ok(answers.into_iter().flat_map(|(_, piece)| piece).collect())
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
