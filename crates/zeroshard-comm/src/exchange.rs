//! Messages of any length, over all-gathers whose parts are equally long on every rank.

/// The bytes of the first part, which starts with the message's length. Most messages fit in it.
const FIRST_PART: usize = 512;

/// One exchange under way. It moves nothing itself: the caller all-gathers each
/// [part](Self::next_part), and passes on what [arrives](Self::receive).
pub struct Exchange<'a> {
    /// What is left of this rank's message.
    unsent: &'a [u8],
    /// The most bytes in a part.
    most: usize,
    /// The length of each rank's message, once its first part is in.
    lens: Vec<usize>,
    /// What has arrived of each rank's message.
    pub messages: Vec<Vec<u8>>,
}

impl<'a> Exchange<'a> {
    /// Starts to give `message` to `ranks` ranks, in parts of at most `most` bytes.
    pub fn new(message: &'a [u8], ranks: usize, most: usize) -> Self {
        Self { unsent: message, most, lens: Vec::new(), messages: vec![Vec::new(); ranks] }
    }

    /// What this rank sends in the next all-gather, or `None` when all messages are whole.
    pub fn next_part(&mut self) -> Option<Vec<u8>> {
        let left = self.lens.iter().zip(&self.messages).map(|(len, message)| len - message.len());
        let (mut part, len) = match left.max() {
            None => ((self.unsent.len() as u64).to_le_bytes().to_vec(), FIRST_PART),
            Some(0) => return None,
            Some(left) => (Vec::new(), left.min(self.most)),
        };
        part.extend(self.unsent.split_off(..self.unsent.len().min(len - part.len()))?);
        part.resize(len, 0);
        Some(part)
    }

    /// Takes the part that `source` sent. The parts of an all-gather must come in rank order.
    pub fn receive(&mut self, source: usize, mut part: &[u8]) {
        let message = &mut self.messages[source];
        if source == self.lens.len() {
            self.lens.push(u64::from_le(bytemuck::pod_read_unaligned(&part[..8])) as usize);
            message.reserve_exact(self.lens[source]);
            part = &part[8..];
        }
        message.extend(&part[..part.len().min(self.lens[source] - message.len())]);
    }
}
