//! Copies of small frames that have been written and not yet acknowledged.
//!
//! All of a rank's links share one pool of chunks, so the memory does not grow with their number. The chunk
//! that was freed last is used first, which keeps the copies in the cache.

use ringway_base::copy::copy;

const CHUNKS: usize = 256;
const NONE: u32 = u32::MAX;

/// The memory in which a rank's links keep their copies.
#[derive(Debug, Default)]
pub struct ReplayPool {
    bytes: Vec<u8>,
    chunk_bytes: usize,
    /// For each chunk, the one after it in its link's copies or in the free list.
    next: Vec<u32>,
    free: u32,
    used_chunks: usize,
    longest_payload: usize,
}

/// One link's copies: a queue of bytes in a chain of chunks.
#[derive(Debug, Default)]
pub(super) struct Copies {
    first: u32,
    last: u32,
    /// Where the bytes begin in the first chunk, and end in the last.
    start: usize,
    end: usize,
    len: usize,
}

impl ReplayPool {
    /// A pool of about `bytes`, for frames whose payloads are at most `longest_payload` bytes long.
    pub fn new(bytes: usize, longest_payload: usize) -> Self {
        let chunk_bytes = bytes.div_ceil(CHUNKS);
        let (bytes, next) = Default::default();
        Self { bytes, chunk_bytes, next, free: NONE, used_chunks: 0, longest_payload }
    }

    /// Whether a payload of `len` bytes may be copied without asking the peer for an acknowledgement.
    #[inline]
    pub(super) fn has_plenty_for(&self, len: usize) -> bool {
        len <= self.longest_payload && self.used_after(len) <= self.chunk_bytes * CHUNKS / 2
    }

    /// Whether such a payload may be copied at all.
    #[inline]
    pub(super) fn has_room_for(&self, len: usize) -> bool {
        len <= self.longest_payload && self.used_after(len) < self.chunk_bytes * (CHUNKS - 1)
    }

    #[inline]
    fn used_after(&self, len: usize) -> usize {
        self.used_chunks * self.chunk_bytes + len
    }

    fn allocate(&mut self) -> u32 {
        self.used_chunks += 1;
        if self.free == NONE {
            // A rank that has only shared memory never comes here. Pages that are reserved cost nothing until used.
            self.bytes.reserve((CHUNKS * self.chunk_bytes).saturating_sub(self.bytes.len()));
            self.next.reserve(CHUNKS.saturating_sub(self.next.len()));
            self.next.push(NONE);
            self.bytes.resize(self.next.len() * self.chunk_bytes, 0);
            return self.next.len() as u32 - 1;
        }
        let chunk = self.free;
        self.free = self.next[chunk as usize];
        chunk
    }

    /// Frees `chunk`, and returns the one that followed it.
    fn release(&mut self, chunk: u32) -> u32 {
        self.used_chunks -= 1;
        std::mem::replace(&mut self.next[chunk as usize], std::mem::replace(&mut self.free, chunk))
    }
}

impl Copies {
    #[inline]
    pub(super) fn append(&mut self, mut bytes: &[u8], pool: &mut ReplayPool) {
        while !bytes.is_empty() {
            if self.len == 0 {
                self.first = pool.allocate();
                (self.last, self.start, self.end) = (self.first, 0, 0);
            } else if self.end == pool.chunk_bytes {
                let chunk = pool.allocate();
                pool.next[self.last as usize] = chunk;
                (self.last, self.end) = (chunk, 0);
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(pool.chunk_bytes - self.end));
            let at = self.last as usize * pool.chunk_bytes + self.end;
            copy(&mut pool.bytes[at..at + piece.len()], piece);
            (self.end, self.len, bytes) = (self.end + piece.len(), self.len + piece.len(), rest);
        }
    }

    /// Forgets the oldest `len` bytes, of which there must be as many.
    #[inline]
    pub(super) fn discard(&mut self, len: usize, pool: &mut ReplayPool) {
        (self.start, self.len) = (self.start + len, self.len - len);
        while self.start >= pool.chunk_bytes || (self.len == 0 && self.start > 0) {
            self.first = pool.release(self.first);
            self.start = self.start.saturating_sub(pool.chunk_bytes);
        }
    }

    pub(super) fn clear(&mut self, pool: &mut ReplayPool) {
        if self.len > 0 {
            self.discard(self.len, pool);
        }
    }

    /// A non-empty run of the bytes that starts at `offset`.
    pub(super) fn bytes<'a>(&self, offset: usize, pool: &'a ReplayPool) -> &'a [u8] {
        let (hops, within) =
            ((self.start + offset) / pool.chunk_bytes, (self.start + offset) % pool.chunk_bytes);
        let chunk = (0..hops).fold(self.first, |chunk, _| pool.next[chunk as usize]);
        let len = (pool.chunk_bytes - within).min(self.len - offset);
        &pool.bytes[chunk as usize * pool.chunk_bytes + within..][..len]
    }
}
