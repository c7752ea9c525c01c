//! The memory that a group's collectives in progress read and write.
//!
//! Collectives are numbered from 1, and count as complete only in that order. So an address needs only its
//! last reader and its last writer, and a claim takes O(log n) for each of its ranges, amortised.

use std::collections::BTreeMap;
use std::ops::Range;

use pyo3::prelude::*;

#[pyclass(module = "ringway._native")]
#[derive(Default)]
pub(crate) struct Accesses {
    readers: Ranges,
    writers: Ranges,
}

#[derive(Default)]
struct Ranges {
    /// Disjoint ranges by their starts, each with its end and the number of its last user.
    by_start: BTreeMap<usize, (usize, u64)>,
    /// The size at which the ranges of complete collectives are next removed.
    prune_at: usize,
}

#[pymethods]
impl Accesses {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn claim(&mut self, number: u64, complete: u64, accesses: &Bound<'_, PyAny>) -> PyResult<u64> {
        let mut claimed = Vec::new();
        for access in accesses.try_iter()? {
            let (address, len, written): (usize, usize, bool) = access?.extract()?;
            let range = address..address.saturating_add(len);
            if range.is_empty() {
                continue;
            }
            let writer = self.writers.user(&range, complete);
            let reader = || written.then(|| self.readers.user(&range, complete)).flatten();
            if let Some(earlier) = writer.or_else(reader) {
                return Ok(earlier);
            }
            claimed.push((range, written));
        }
        for (range, written) in claimed {
            let ranges = if written { &mut self.writers } else { &mut self.readers };
            ranges.prune(complete);
            ranges.assign(range, number);
        }
        Ok(0)
    }
}

impl Ranges {
    /// A collective after `complete` that uses some of `range`.
    fn user(&mut self, range: &Range<usize>, complete: u64) -> Option<u64> {
        loop {
            let (start, _, number) = self.last_overlap(range)?;
            if number > complete {
                return Some(number);
            }
            self.by_start.remove(&start);
        }
    }

    fn assign(&mut self, range: Range<usize>, number: u64) {
        while let Some((start, end, earlier)) = self.last_overlap(&range) {
            self.by_start.remove(&start);
            if start < range.start {
                self.by_start.insert(start, (range.start, earlier));
            }
            if end > range.end {
                self.by_start.insert(range.end, (end, earlier));
            }
        }
        self.by_start.insert(range.start, (range.end, number));
    }

    fn last_overlap(&self, range: &Range<usize>) -> Option<(usize, usize, u64)> {
        let (&start, &(end, number)) = self.by_start.range(..range.end).next_back()?;
        (end > range.start).then_some((start, end, number))
    }

    fn prune(&mut self, complete: u64) {
        if self.by_start.len() >= self.prune_at {
            self.by_start.retain(|_, (_, number)| *number > complete);
            self.prune_at = 2 * self.by_start.len() + 64;
        }
    }
}
