//! Agree once, then follow: how ranks record their passes, learn scripts, and take one up.
//!
//! Scripts change only in rounds, and only by what the rounds carry, so all ranks hold the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::agreement::{Call, Want};
use super::script::{Cursor, Entry, Need, Script};
use crate::layout::Layout;

/// The pass that a rank is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PassId {
    pub engine: usize,
    /// This rank's own counts, which tell one pass, and one stretch of it, from the next.
    pub pass: u64,
    pub stretch: u64,
    pub backward: bool,
    /// The factor of its gradients.
    pub factor: f32,
}

/// The name of a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Key {
    /// The engine, whether the pass is a backward, and how often another call has come between.
    /// A segment also ends by its length. That isn't counted, so decoding reuses its scripts.
    segment: (usize, bool, usize),
    /// It tells apart passes over different parts of a model.
    first: Need,
}

/// What a rank adds to its want in a round.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Note {
    /// The segment that the want is the first of, and the factor of its gradients.
    opens: Option<(Key, f32)>,
    /// What the rank needed in its last segment: `None` if that was exactly the script.
    trace: Option<(Key, Option<Vec<Entry>>)>,
    /// The parameters that the last script summed, and that this rank gave no gradient.
    unsent: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Scripts {
    known: BTreeMap<Key, Script>,
    /// Each engine's layout, last pass, and how often that pass was interrupted.
    engines: BTreeMap<usize, (Arc<Layout>, u64, usize)>,
    /// The segment under way, and what this rank has needed in it.
    recording: Option<(PassId, Key, Vec<Entry>)>,
    note: Note,
    pub following: Option<Cursor>,
}

fn entry(call: &Call) -> Option<Entry> {
    match call {
        Call::Gather(number) => Some(Entry { need: Need::Gather(*number), params: Vec::new() }),
        Call::Reduce(offer) => {
            let need = Need::Reduce { unit: offer.unit, held: offer.held };
            Some(Entry { need, params: offer.params.clone() })
        }
        _ => None,
    }
}

impl Scripts {
    pub fn add(&mut self, engine: usize, layout: &Arc<Layout>) {
        self.engines.insert(engine, (Arc::clone(layout), 0, 0));
    }

    pub fn forget(&mut self, engine: usize) {
        self.engines.remove(&engine);
        self.known.retain(|key, _| key.segment.0 != engine);
    }

    /// This rank has come to `want`, in `pass` or outside any.
    pub fn record(&mut self, want: &Want, pass: Option<PassId>) {
        self.note.opens = None;
        let needed = pass.zip(entry(&want.call));
        // A wrong guess costs the whole script, so none is longer than a few passes over the model.
        let in_stretch = needed.as_ref().zip(self.recording.as_ref());
        let in_stretch = in_stretch.is_some_and(|((pass, _), (own, ..))| pass == own);
        let goes_on = |(own, _, trace): &(PassId, Key, Vec<Entry>)| {
            in_stretch && trace.len() < 4 * self.engines[&own.engine].0.gathers.len()
        };
        if let Some((_, key, trace)) = self.recording.take_if(|recording| !goes_on(recording)) {
            let is_known = self.known.get(&key).is_some_and(|script| script.entries == trace);
            self.note.trace = Some((key, (!is_known).then_some(trace)));
        }
        let Some((pass, entry)) = needed else { return };
        if let (None, Some((_, last, count))) =
            (&self.recording, self.engines.get_mut(&pass.engine))
        {
            let is_new = std::mem::replace(last, pass.pass) != pass.pass;
            *count = if is_new { 0 } else { *count + usize::from(!in_stretch) };
            let key = Key { segment: (pass.engine, pass.backward, *count), first: entry.need };
            self.note.opens = Some((key, pass.factor));
            self.recording = Some((pass, key, Vec::new()));
        }
        self.recording.iter_mut().for_each(|(.., trace)| trace.push(entry.clone()));
    }

    /// The entry of the script under way that serves `want`, which is the last one recorded.
    pub fn find(&self, want: &Want) -> Option<usize> {
        let goes_on = self.recording.is_some() && self.note.opens.is_none();
        let cursor = self.following.as_ref().filter(|cursor| want.engine == Some(cursor.engine));
        cursor.filter(|_| goes_on)?.find(&entry(&want.call)?)
    }

    pub fn note(&self) -> Note {
        let unsent = self.following.iter().flat_map(|cursor| cursor.unsent.clone()).collect();
        Note { unsent, ..self.note.clone() }
    }

    /// Ends the script under way, which every rank has run out before it came to this round.
    /// Returns its engine, and the parameters that some rank gave a gradient.
    pub fn close(&mut self, notes: &[Note]) -> Option<(usize, Vec<usize>)> {
        let Cursor { engine, entries, .. } = self.following.take()?;
        let is_sent =
            |param: &_| notes.iter().any(|note| note.unsent.binary_search(param).is_err());
        Some((engine, entries.into_iter().flat_map(|entry| entry.params).filter(is_sent).collect()))
    }

    /// Takes up a script in place of serving the `served` ranks, and returns whether it did.
    ///
    /// That needs every rank to be entering the same segment, or to be waiting for those that are.
    pub fn open(&mut self, rank: usize, wants: &[Want], notes: &[Note], served: &[usize]) -> bool {
        let key = notes[served[0]].opens.map(|(key, _)| key);
        let enters = |rank: usize| {
            notes[rank].opens.zip(key).is_some_and(|((own, _), key)| own.segment == key.segment)
        };
        let script = key.and_then(|key| self.known.get(&key)).filter(|script| script.is_reliable());
        let all_can =
            (0..wants.len()).all(|rank| enters(rank) || entry(&wants[rank].call).is_none());
        self.following = script.zip(key).filter(|_| all_can).map(|(script, key)| {
            let factors = notes.iter().map(|note| note.opens.map_or(1.0, |(_, factor)| factor));
            Cursor::new(key.segment.0, script.entries.clone(), factors.collect())
        });
        // Ranks that start with different layers must still learn one script.
        if let (true, Some(key), Some(recording)) = (enters(rank), key, &mut self.recording) {
            recording.1 = key;
            self.note.opens = self.note.opens.map(|(_, factor)| (key, factor));
        }
        let follows = self.following.is_some();
        let goes_on = |rank: &usize| if follows { enters(*rank) } else { served.contains(rank) };
        self.learn((0..notes.len()).filter(goes_on).map(|rank| &notes[rank]));
        if goes_on(&rank) {
            self.note = Note::default();
        }
        follows
    }

    fn learn<'a>(&mut self, notes: impl Iterator<Item = &'a Note>) {
        let mut by_key = BTreeMap::<Key, Vec<_>>::new();
        for (key, trace) in notes.filter_map(|note| note.trace.as_ref()) {
            by_key.entry(*key).or_default().push(trace);
        }
        for (key, mut traces) in by_key {
            let (engine, backward, _) = key.segment;
            let Some((layout, ..)) = self.engines.get(&engine) else { continue };
            let script = self.known.entry(key).or_default();
            traces.dedup();
            let whole = |trace: &Option<_>| trace.clone().unwrap_or_else(|| script.entries.clone());
            let traces: Vec<_> = traces.into_iter().map(whole).collect();
            let direction = if backward { -2 } else { 2 };
            script.learn(&traces, |need| match need {
                Need::Gather(number) => direction * layout.gathers[number].unit as isize,
                Need::Reduce { unit, .. } => direction * unit as isize + 1,
            });
        }
    }
}
