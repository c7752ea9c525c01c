//! Which receive takes which message: MPI's posted-receive queue and unexpected-message queue.
//!
//! A message goes to the oldest posted receive that accepts it, and a receive takes the oldest message
//! that it accepts. Both queues are indexed by sender and tag, so no method searches. Nothing is
//! allocated once the queues have been as long before, except for a message that is given back.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use ringway_transport::link::Header;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::exec::arena::Room;

/// The sender that a receive accepts, or `None` for any; and its tag.
pub type Pattern = (Option<u32>, u64);

#[derive(Default)]
pub struct Matcher {
    /// Each receive's place in the order of posting, and the key of its transfer.
    posted: Queues<(u64, usize)>,
    /// With the two nodes of `in_order` that list each. One that was given back has none.
    unexpected: Slab<(Envelope, Option<[usize; 2]>)>,
    in_order: Queues<usize>,
    /// The messages that were given back, which may come in any order. By pattern and sequence.
    given_back: BTreeMap<(Pattern, u64), usize>,
    /// Numbers receives and messages as they come.
    count: u64,
}

/// A message that has arrived, or whose request to send has.
pub struct Envelope {
    pub peer: u32,
    pub header: Header,
    /// From [`Matcher::next_sequence`], when it first arrived.
    pub sequence: u64,
    pub data: Data,
}

/// Where a message's bytes are.
pub enum Data {
    AtSender,
    Held(Room),
    /// In the saved message with this key, or on their way there.
    Saved(usize),
}

/// Identifies a posted receive until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Posting(usize);

impl Matcher {
    pub fn next_sequence(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    pub fn post(&mut self, pattern: Pattern, transfer: usize) -> Posting {
        let sequence = self.next_sequence();
        Posting(self.posted.push(pattern, (sequence, transfer)))
    }

    pub fn unpost(&mut self, Posting(node): Posting) {
        self.posted.remove(node);
    }

    /// The oldest posted receive that accepts a message, and the key of its transfer.
    pub fn receive_for(&self, peer: u32, header: &Header) -> Option<(Posting, usize)> {
        let fronts = patterns(peer, header).into_iter().filter_map(|one| self.posted.front(one));
        let (node, &(_, transfer)) = fronts.min_by_key(|(_, (sequence, _))| *sequence)?;
        Some((Posting(node), transfer))
    }

    /// Keeps a message that no posted receive accepts.
    pub fn keep(&mut self, envelope: Envelope) {
        let (key, patterns) =
            (self.unexpected.vacant_key(), patterns(envelope.peer, &envelope.header));
        let nodes = if let Data::Saved(_) = envelope.data {
            self.given_back.extend(patterns.map(|pattern| ((pattern, envelope.sequence), key)));
            None
        } else {
            Some(patterns.map(|pattern| self.in_order.push(pattern, key)))
        };
        self.unexpected.insert((envelope, nodes));
    }

    /// Removes the oldest message that `pattern` accepts.
    pub fn take(&mut self, pattern: Pattern) -> Option<Envelope> {
        let (envelope, nodes) = self.unexpected.remove(self.oldest(pattern)?);
        for pattern in
            patterns(envelope.peer, &envelope.header).into_iter().filter(|_| nodes.is_none())
        {
            self.given_back.remove(&(pattern, envelope.sequence));
        }
        nodes.into_iter().flatten().for_each(|node| self.in_order.remove(node));
        Some(envelope)
    }

    /// Whether the message that `pattern` would take has its bytes on this rank.
    pub fn has_data_for(&self, pattern: Pattern) -> bool {
        self.oldest(pattern)
            .is_some_and(|key| !matches!(self.unexpected[key].0.data, Data::AtSender))
    }

    /// The messages that no receive has taken.
    pub fn into_unexpected(self) -> impl Iterator<Item = Envelope> {
        self.unexpected.into_iter().map(|(_, (envelope, _))| envelope)
    }

    fn oldest(&self, pattern: Pattern) -> Option<usize> {
        let fresh = self.in_order.front(pattern).map(|(_, &key)| key);
        let given_back = self.given_back.range((pattern, 0)..=(pattern, u64::MAX)).next();
        let keys = fresh.into_iter().chain(given_back.map(|(_, &key)| key));
        keys.min_by_key(|&key| self.unexpected[key].0.sequence)
    }
}

/// The two patterns that accept a message.
fn patterns(peer: u32, header: &Header) -> [Pattern; 2] {
    [Some(peer), None].map(|sender| (sender, header.position.window))
}

/// A queue for each pattern, as linked lists in one slab.
#[derive(Default)]
struct Queues<V> {
    /// The first and the last node of each queue that is not empty.
    ends: FxHashMap<Pattern, [usize; 2]>,
    nodes: Slab<Node<V>>,
}

struct Node<V> {
    pattern: Pattern,
    value: V,
    previous: Option<usize>,
    next: Option<usize>,
}

impl<V> Queues<V> {
    /// Returns the new node.
    fn push(&mut self, pattern: Pattern, value: V) -> usize {
        let node = self.nodes.vacant_key();
        let [_, last] = self.ends.entry(pattern).or_insert([node; 2]);
        let previous = Some(std::mem::replace(last, node)).filter(|&last| last != node);
        previous.into_iter().for_each(|previous| self.nodes[previous].next = Some(node));
        self.nodes.insert(Node { pattern, value, previous, next: None })
    }

    fn front(&self, pattern: Pattern) -> Option<(usize, &V)> {
        let &[first, _] = self.ends.get(&pattern)?;
        Some((first, &self.nodes[first].value))
    }

    fn remove(&mut self, node: usize) {
        let Node { pattern, previous, next, .. } = self.nodes.remove(node);
        previous.into_iter().for_each(|previous| self.nodes[previous].next = next);
        next.into_iter().for_each(|next| self.nodes[next].previous = previous);
        let Entry::Occupied(mut ends) = self.ends.entry(pattern) else { return };
        match (previous, next) {
            (None, None) => drop(ends.remove()),
            (None, Some(next)) => ends.get_mut()[0] = next,
            (Some(previous), None) => ends.get_mut()[1] = previous,
            (Some(_), Some(_)) => {}
        }
    }
}
