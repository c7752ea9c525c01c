//! What a fan-in works with. It is kept from one to the next, so that none allocates.

use ringway_collectives::kernel::Operand;
use ringway_transport::shm::region::Chunk;

#[derive(Default)]
pub struct FanInBuffers {
    /// For each member, where its message is.
    pub inputs: Vec<Input>,
    pub operands: Vec<Operand<'static>>,
    /// The chunks of a call that takes the short cut.
    pub chunks: Vec<Chunk>,
    /// Copies of chunks that must not change while they are used.
    pub checked: Vec<u8>,
    pub own_copy: Vec<u8>,
}

pub struct Input {
    /// `None` if the message has come over the link.
    pub chunk: Option<Chunk>,
    /// How much of the message has been used.
    pub used: usize,
}
