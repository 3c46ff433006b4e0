//! Things that every rank does, and that fail on all ranks or on none.

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::World;
use crate::error::{Error, Result};

/// A call that every rank makes, of one engine or of the world itself.
#[derive(Clone, Copy)]
pub struct Together<'a> {
    pub(crate) world: &'a World,
    pub(crate) engine: Option<usize>,
    /// The user's word for it.
    pub(crate) call: &'a str,
}

impl Together<'_> {
    /// Waits for every rank, and returns their values.
    pub async fn share<T: Serialize + DeserializeOwned>(self, own: &T) -> Result<Vec<T>> {
        self.world.driver().meet(self.engine, self.call, own).await
    }

    /// Returns every rank's value, or the lowest rank's error.
    pub async fn all<T: Serialize + DeserializeOwned>(self, own: Result<T>) -> Result<Vec<T>> {
        let all = self.share(&own).await?;
        let alike = all.iter().all(|other| other.as_ref().err() == own.as_ref().err());
        let outcome = |(rank, outcome): (usize, Result<T>)| {
            outcome.map_err(|error| if alike { error } else { error.on_rank(rank) })
        };
        all.into_iter().enumerate().map(outcome).collect()
    }

    /// Returns `own` if it is a success on every rank.
    pub async fn succeed<T>(self, own: Result<T>) -> Result<T> {
        self.all(own.as_ref().map(drop).map_err(Error::clone)).await?;
        own
    }

    /// Runs `action` on rank 0, and gives its outcome to every rank.
    pub async fn on_rank_0<T: Serialize + DeserializeOwned + Default>(
        self,
        action: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = if self.world.rank() == 0 { action() } else { Ok(T::default()) };
        Ok(self.all(own).await?.swap_remove(0))
    }

    /// Compares the ranks' `lines`. If they differ, returns the first rank that is unlike rank 0,
    /// and the first lines in which the two are. A line is empty where a rank has no more.
    pub async fn first_difference(
        self,
        lines: Vec<String>,
    ) -> Result<Option<(usize, [String; 2])>> {
        let hashes = self.share(&xxh3_64(lines.join("\n").as_bytes())).await?;
        let Some(other) = hashes.iter().position(|hash| *hash != hashes[0]) else {
            return Ok(None);
        };
        let all = self.share(&lines).await?;
        let at = all[0].iter().zip(&all[other]).take_while(|(a, b)| a == b).count();
        Ok(Some((other, [0, other].map(|rank| all[rank].get(at).cloned().unwrap_or_default()))))
    }
}
