//! [`Replica`], with its broadcast, its averaging of gradients and its check.

use ringway::Group;

use crate::buckets::{self, WORD_BYTES};
use crate::layout::{self, Entry};
use crate::transfer::Transfer;
use crate::{ErrorKind, Result, Tensors, agreement};

const DEFAULT_BUCKET_BYTES: usize = 4 << 20;

/// This rank's part in data-parallel training.
///
/// All ranks make the same calls in the same order. Each call first makes sure of that, and that the
/// ranks describe the same parameters, so one `Replica` may serve several models. In a group of one,
/// no tensor is read or written.
///
/// After an error of the kind [`Framework`](ErrorKind::Framework) or [`Group`](ErrorKind::Group), some
/// tensors may have been replaced and others not.
#[derive(Clone, Debug)]
pub struct Replica {
    group: Group,
    bucket_bytes: usize,
}

impl Replica {
    /// Joins the job that launched this process, as [`Group::from_env`] does.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Group::from_env()?))
    }

    /// Trains with the other ranks of `group`.
    pub fn new(group: Group) -> Self {
        Self { group, bucket_bytes: DEFAULT_BUCKET_BYTES }
    }

    /// Sets the most that one collective carries, 4 MiB by default. All ranks must set the same. It
    /// is rounded down to a multiple of 8 bytes, and is at least 8.
    #[must_use]
    pub fn with_bucket_bytes(self, bytes: usize) -> Self {
        Self { bucket_bytes: (bytes / WORD_BYTES).max(1) * WORD_BYTES, ..self }
    }

    /// The group, for any other collective.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// Gives every rank the `weights` of rank 0.
    pub fn broadcast(&self, weights: &mut impl Tensors) -> Result<()> {
        self.call("broadcast", weights, &|call, entries, weights| {
            agreement::begin(&self.group, call, entries, &mut [])?;
            let buckets = buckets::plan(entries.iter(), self.bucket_bytes);
            Transfer::Broadcast.run(&self.group, &buckets, weights)
        })
    }

    /// Replaces each of `gradients` with its average over the ranks, the same bits on all of them.
    ///
    /// A rank that lacks a gradient counts as zeros, and is given the average too. A gradient that no
    /// rank has stays absent, so that an optimiser passes its parameter over as it would in one process.
    pub fn average_gradients(&self, gradients: &mut impl Tensors) -> Result<()> {
        self.call("average_gradients", gradients, &|call, entries, gradients| {
            let wanted = self.agree_on_gradients(call, entries, gradients)?;
            self.average(wanted, gradients)
        })
    }

    /// Averages as [`average_gradients`](Self::average_gradients) does, but reads the gradients of each type
    /// in the order in which rank 0 lists them.
    ///
    /// This lets averaging overlap with the backward pass. Call it on a thread of its own, list the
    /// parameters in the order in which the pass reaches them, and let [`Tensors::read`] wait for each gradient.
    pub fn average_gradients_in_order(&self, gradients: &mut impl Tensors) -> Result<()> {
        self.call("average_gradients_in_order", gradients, &|call, entries, gradients| {
            let wanted = self.agree_on_gradients(call, entries, gradients)?;
            let mut places = Vec::from_iter(wanted.iter().map(|entry| entry.index as u64));
            self.group.broadcast(&mut places, 0)?;
            let mut placed = Vec::from_iter(places.into_iter().zip(wanted));
            placed.sort_by_key(|&(place, _)| place);
            self.average(placed.into_iter().map(|(_, entry)| entry).collect(), gradients)
        })
    }

    /// Checks that all ranks hold the same `weights`, bit for bit, by a 64-bit digest of each.
    ///
    /// If they do not, every rank gets an error of the kind [`Values`](ErrorKind::Values) that names the
    /// parameter and the ranks.
    pub fn check(&self, weights: &mut impl Tensors) -> Result<()> {
        self.call("check", weights, &|call, entries, weights| {
            agreement::begin(&self.group, call, entries, &mut [])?;
            agreement::compare_values(&self.group, entries, weights)
        })
    }

    /// Begins `call`, and returns the entries that have a gradient on any rank.
    fn agree_on_gradients<'a>(
        &self,
        call: &str,
        entries: &'a [Entry],
        gradients: &dyn Tensors,
    ) -> Result<Vec<&'a Entry>> {
        let has = |entry: &Entry| {
            entry.parameter.float_type().is_some() && gradients.is_present(entry.index)
        };
        let mut present: Vec<bool> = entries.iter().map(has).collect();
        agreement::begin(&self.group, call, entries, &mut present)?;
        // The type is tested again because `present` now holds what other ranks have sent.
        let wanted = entries.iter().zip(present).filter_map(|(entry, present)| {
            (present && entry.parameter.float_type().is_some()).then_some(entry)
        });
        Ok(wanted.collect())
    }

    fn average(&self, entries: Vec<&Entry>, gradients: &mut dyn Tensors) -> Result<()> {
        let buckets = buckets::plan(entries.into_iter(), self.bucket_bytes);
        Transfer::Average.run(&self.group, &buckets, gradients)
    }

    fn call(&self, name: &str, tensors: &mut dyn Tensors, body: &Body) -> Result<()> {
        let outcome = layout::entries(tensors).and_then(|entries| {
            if self.size() == 1 {
                return Ok(());
            }
            body(&format!("{name}, with buckets of {} bytes", self.bucket_bytes), &entries, tensors)
        });
        outcome.map_err(|error| match error.kind() {
            // The ranks are in different calls, and their errors should read alike.
            ErrorKind::Calls => error,
            ErrorKind::Framework => {
                // No other rank knows of it.
                self.group.abort(&error);
                error.blaming(agreement::job_rank(&self.group, self.rank())).during(name)
            }
            _ => error.during(name),
        })
    }
}

/// The work of one call. Its arguments are the description of the call that the ranks must agree on, the sorted
/// parameters, and the tensors.
type Body<'a> = dyn Fn(&str, &[Entry], &mut dyn Tensors) -> Result<()> + 'a;
