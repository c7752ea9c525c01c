//! Which bytes travel together.

use std::ops::Range;

use crate::Float;
use crate::layout::Entry;

/// A bucket's size is a multiple of this, so that no element is cut in two.
pub(crate) const WORD_BYTES: usize = size_of::<u64>();

/// What one collective carries: tensors of one type. Only one that is larger than a bucket is cut.
pub(crate) struct Bucket<'a> {
    pub float: Option<Float>,
    pub bytes: usize,
    pub pieces: Vec<Piece<'a>>,
}

/// Some of a tensor's bytes.
pub(crate) struct Piece<'a> {
    pub entry: &'a Entry,
    pub in_tensor: Range<usize>,
    pub in_bucket: Range<usize>,
}

/// Packs `entries` into buckets of at most `limit` bytes. The parts of a tensor follow each other.
pub(crate) fn plan<'a>(entries: impl Iterator<Item = &'a Entry>, limit: usize) -> Vec<Bucket<'a>> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| entry.parameter.float_type().map(|float| float as u8));
    let mut buckets: Vec<Bucket> = Vec::new();
    for entry in entries {
        let float = entry.parameter.float_type();
        // An empty tensor has a piece too, since its gradient may have to be created.
        for start in (0..entry.bytes.max(1)).step_by(limit) {
            let len = limit.min(entry.bytes - start);
            let mut bucket = buckets
                .pop_if(|last| last.float == float && len <= limit - last.bytes)
                .unwrap_or(Bucket { float, bytes: 0, pieces: Vec::new() });
            let in_bucket = bucket.bytes..bucket.bytes + len;
            bucket.pieces.push(Piece { entry, in_tensor: start..start + len, in_bucket });
            bucket.bytes += len;
            buckets.push(bucket);
        }
    }
    buckets
}

impl Piece<'_> {
    pub fn is_first(&self) -> bool {
        self.in_tensor.start == 0
    }

    pub fn is_last(&self) -> bool {
        self.in_tensor.end == self.entry.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Parameter;

    #[test]
    fn buckets_are_bounded_and_hold_one_type() {
        let tensors = [(Float::F32, 2), (Float::F64, 1), (Float::F32, 1), (Float::F32, 9)];
        let entries = tensors.map(|(float, len)| {
            let parameter = Parameter::float("", [len], float);
            Entry { bytes: parameter.bytes().unwrap(), parameter, index: 0 }
        });
        let buckets = plan(entries.iter(), 16);
        let found: Vec<_> = buckets.iter().map(|b| (b.float.unwrap(), b.bytes)).collect();
        let singles = [12, 16, 16, 4].map(|bytes| (Float::F32, bytes));
        assert_eq!(found, [&singles[..], &[(Float::F64, 8)]].concat());
    }
}
