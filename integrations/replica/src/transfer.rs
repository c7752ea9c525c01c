//! Moving buckets: out of the framework, through a collective, and back.
//!
//! A few buckets are in flight at once, so that copying some overlaps with sending others. They are completed
//! in the order in which they were started.

use std::collections::VecDeque;

use bytemuck::Pod;
use ringway::{Group, Op, Pending, bf16, f16};

use crate::buckets::{Bucket, WORD_BYTES};
use crate::{Float, Result, Tensors};

const MAX_IN_FLIGHT: usize = 4;

/// A bucket whose collective has been started.
type InFlight<'a> = (&'a Bucket<'a>, Pending<Buffer>);

/// What becomes of each bucket.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transfer {
    Broadcast,
    Average,
}

/// A bucket's memory, aligned for every type.
#[derive(Default)]
struct Buffer {
    words: Vec<u64>,
    bytes: usize,
}

impl Transfer {
    pub fn run(self, group: &Group, buckets: &[Bucket], tensors: &mut dyn Tensors) -> Result<()> {
        let reads = self == Self::Average || group.rank() == 0;
        let writes = self == Self::Average || group.rank() != 0;
        // A tensor that spans buckets waits in these, since the framework handles only whole ones.
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        let mut complete = |(bucket, pending): InFlight, tensors: &mut dyn Tensors| {
            let mut buffer = pending.wait()?;
            if writes {
                unpack(bucket, buffer.as_mut(), &mut incoming, tensors)?;
            }
            Result::<_>::Ok(buffer)
        };

        let mut in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT);
        for bucket in buckets {
            let oldest = (in_flight.len() == MAX_IN_FLIGHT).then(|| in_flight.pop_front());
            let mut buffer = match oldest.flatten() {
                Some(oldest) => complete(oldest, tensors)?,
                None => Buffer::default(),
            };
            buffer.resize(bucket.bytes);
            if reads {
                self.pack(bucket, buffer.as_mut(), &mut outgoing, tensors)?;
            }
            in_flight.push_back((bucket, self.start(group, bucket.float, buffer)));
        }
        in_flight.into_iter().try_for_each(|oldest| complete(oldest, tensors).map(drop))
    }

    fn pack(
        self,
        bucket: &Bucket,
        buffer: &mut [u8],
        whole: &mut Vec<u8>,
        tensors: &mut dyn Tensors,
    ) -> Result<()> {
        for piece in &bucket.pieces {
            let room = &mut buffer[piece.in_bucket.clone()];
            if self == Self::Average && !tensors.is_present(piece.entry.index) {
                room.fill(0);
            } else if piece.is_first() && piece.is_last() {
                piece.entry.read(tensors, room)?;
            } else {
                if piece.is_first() {
                    whole.resize(piece.entry.bytes, 0);
                    piece.entry.read(tensors, whole)?;
                }
                room.copy_from_slice(&whole[piece.in_tensor.clone()]);
            }
        }
        Ok(())
    }

    fn start(self, group: &Group, float: Option<Float>, buffer: Buffer) -> Pending<Buffer> {
        let start = group.start();
        match (self, float) {
            (Self::Broadcast, _) => start.broadcast::<u8, _>(buffer, 0),
            (Self::Average, Some(Float::F16)) => start.all_reduce::<f16, _>(buffer, Op::Avg),
            (Self::Average, Some(Float::Bf16)) => start.all_reduce::<bf16, _>(buffer, Op::Avg),
            (Self::Average, Some(Float::F32)) => start.all_reduce::<f32, _>(buffer, Op::Avg),
            (Self::Average, Some(Float::F64)) => start.all_reduce::<f64, _>(buffer, Op::Avg),
            (Self::Average, None) => unreachable!("only floats have gradients"),
        }
    }
}

fn unpack(
    bucket: &Bucket,
    buffer: &[u8],
    whole: &mut Vec<u8>,
    tensors: &mut dyn Tensors,
) -> Result<()> {
    for piece in &bucket.pieces {
        let bytes = &buffer[piece.in_bucket.clone()];
        if piece.is_first() && piece.is_last() {
            piece.entry.write(tensors, bytes)?;
            continue;
        }
        whole.resize(piece.entry.bytes, 0);
        whole[piece.in_tensor.clone()].copy_from_slice(bytes);
        if piece.is_last() {
            piece.entry.write(tensors, whole)?;
        }
    }
    Ok(())
}

impl Buffer {
    fn resize(&mut self, bytes: usize) {
        self.words.resize(self.words.len().max(bytes.div_ceil(WORD_BYTES)), 0);
        self.bytes = bytes;
    }
}

impl<T: Pod> AsMut<[T]> for Buffer {
    fn as_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.bytes / size_of::<T>()]
    }
}
