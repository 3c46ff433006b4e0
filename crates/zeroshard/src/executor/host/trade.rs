//! An all-to-all whose parts may have any lengths.

use zeroshard_comm::Result;

use super::Host;
use crate::store::chunks;
use crate::sync::lock;

impl Host {
    /// Sends the ranks their `sent` elements of `values`, and returns the `received` ones in rank order.
    pub fn all_to_all(
        &self,
        values: &[f32],
        sent: &[usize],
        received: &[usize],
    ) -> Result<Vec<f32>> {
        let mut transport = lock(&self.transport);
        let (rank, mut result) = (transport.rank(), vec![0.0f32; received.iter().sum()]);
        let (mut unsent, mut unfilled) = (values, &mut result[..]);
        let sources = Vec::from_iter(sent.iter().filter_map(|&len| unsent.split_off(..len)));
        let mut targets =
            Vec::from_iter(received.iter().filter_map(|&len| unfilled.split_off_mut(..len)));
        targets[rank].copy_from_slice(sources[rank]);

        let others = || (0..sent.len()).filter(|&other| other != rank);
        let longest = others().map(|other| sent[other] as u64).max().unwrap_or(0);
        let all = transport.exchange(&longest.to_le_bytes())?;
        let longest = all.iter().map(|len| u64::from_le(bytemuck::pod_read_unaligned(len))).max();
        let lane = transport.outbox().len() / sent.len() / 4;
        for chunk in chunks(longest.unwrap_or(0) as usize, lane) {
            let within = |len: usize| chunk.start.min(len)..chunk.end.min(len);
            for other in others() {
                let bytes: &[u8] = bytemuck::cast_slice(&sources[other][within(sent[other])]);
                transport.outbox()[4 * other * chunk.len()..][..bytes.len()].copy_from_slice(bytes);
            }
            transport.all_to_all(4 * chunk.len())?;
            for other in others() {
                let bytes: &mut [u8] =
                    bytemuck::cast_slice_mut(&mut targets[other][within(received[other])]);
                bytes.copy_from_slice(&transport.inbox(other)[..bytes.len()]);
            }
        }
        Ok(result)
    }
}
