//! The type and the number of a buffer's elements.

use crate::ByteFormat;
use crate::kernel::Scalar;

/// What a buffer holds.
#[derive(Clone, Copy, Debug)]
pub struct Content {
    /// The element type, if it is one that we know by name.
    pub scalar: Option<Scalar>,
    /// What the elements stand for, if they are bytes that stand for something else.
    pub format: Option<ByteFormat>,
    /// The size of an element; at least 1.
    pub element_bytes: usize,
    /// How many elements there are.
    pub count: usize,
}

impl Content {
    /// No data at all.
    pub const NOTHING: Self = Self { scalar: None, format: None, element_bytes: 1, count: 0 };
    /// The largest element.
    pub const MAX_ELEMENT_BYTES: usize = 64 << 10;

    /// The size of the whole.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.element_bytes * self.count
    }
}
