//! Copying bytes at full speed on every processor.

/// Copies `source` to `target`, which is as long.
///
/// On AMD's Zen, the instruction that `memcpy` uses from a few KiB on is 15 times slower when the
/// target lies just past the source, modulo the page size. Buffers allocated one after the other do.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    const SHORT_BYTES: usize = 2048;
    let distance = target.as_ptr().addr().wrapping_sub(source.as_ptr().addr()) % 4096;
    if !(1..32).contains(&distance) {
        return target.copy_from_slice(source);
    }
    assert_eq!(target.len(), source.len());
    for (target, source) in target.chunks_mut(SHORT_BYTES).zip(source.chunks(SHORT_BYTES)) {
        target.copy_from_slice(source);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_whole_at_any_distance() {
        for distance in [0, 1, 16, 31, 32] {
            let mut bytes: Vec<u8> = (0..20_000).map(|at| (at % 251) as u8).collect();
            let (source, target) = bytes.split_at_mut(8192 + distance);
            super::copy(&mut target[..7001], &source[..7001]);
            assert!(target[..7001] == source[..7001] && target[7001] != source[7001]);
        }
    }
}
