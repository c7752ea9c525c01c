//! What a call asks for, in the form that every message carries.

use std::fmt;

use bincode::{Decode, Encode};

use crate::kernel::{Operation, Scalar};
use crate::schedule::Collective;

/// The arguments on which all ranks of a call must agree. A peer's may hold any bits.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode, bytemuck::Pod, bytemuck::Zeroable,
)]
pub struct Signature {
    /// 0 for a call that was refused.
    collective: u8,
    /// 0 for a type that is only moved.
    scalar: u8,
    /// 0 where nothing is reduced.
    operation: u8,
    rooted: u8,
    root: u32,
    element_bytes: u64,
    count: u64,
    /// A digest of the order in which the rank listed the group's members.
    order: u64,
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug)]
pub struct Content {
    /// The element type, if it is one that we know by name.
    pub scalar: Option<Scalar>,
    /// The size of an element; at least 1.
    pub element_bytes: usize,
    /// How many elements there are.
    pub count: usize,
}

impl Content {
    /// No data at all.
    pub const NOTHING: Self = Self { scalar: None, element_bytes: 1, count: 0 };
    /// The largest element.
    pub const MAX_ELEMENT_BYTES: usize = 64 << 10;

    /// The size of the whole.
    pub fn bytes(&self) -> usize {
        self.element_bytes * self.count
    }
}

impl Signature {
    /// Stands in the order of calls for one whose arguments were wrong on their face.
    pub(crate) const REFUSED: Self = Self {
        collective: 0,
        scalar: 0,
        operation: 0,
        rooted: 0,
        root: 0,
        element_bytes: 0,
        count: 0,
        order: 0,
    };

    #[inline]
    pub(crate) fn new(
        collective: Collective,
        content: Content,
        operation: Option<Operation>,
        root: Option<u32>,
        order: u64,
    ) -> Self {
        Self {
            collective: collective as u8,
            scalar: content.scalar.map_or(0, |scalar| scalar as u8),
            operation: operation.map_or(0, |operation| operation as u8),
            rooted: root.is_some().into(),
            root: root.unwrap_or(0),
            element_bytes: content.element_bytes as u64,
            count: content.count as u64,
            order,
        }
    }

    #[inline]
    pub(crate) fn to_words(self) -> [u64; 4] {
        bytemuck::cast(self)
    }

    #[inline]
    pub(crate) fn from_words(words: [u64; 4]) -> Self {
        bytemuck::cast(words)
    }

    /// Whether both are real calls, made on lists of the same members in different orders.
    pub(crate) fn differs_in_order(&self, other: &Self) -> bool {
        self.order != other.order && ![self, other].contains(&&Self::REFUSED)
    }

    /// The weightiest thing in which two signatures differ.
    pub(crate) fn difference(&self, other: &Self) -> &'static str {
        if self.collective != other.collective {
            "collective"
        } else if (self.scalar, self.element_bytes) != (other.scalar, other.element_bytes) {
            "type"
        } else if self.count != other.count {
            "buffer length"
        } else if self.operation != other.operation {
            "operation"
        } else {
            "root"
        }
    }
}

/// `all_reduce of 1000 f32 with sum`
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(collective) = Collective::from_code(self.collective) else {
            return f.write_str("a call that was refused");
        };
        f.write_str(collective.name())?;
        match Scalar::from_code(self.scalar) {
            Some(scalar) => write!(f, " of {} {}", self.count, scalar.name())?,
            None if collective == Collective::Barrier => {}
            None => write!(f, " of {} elements of {} bytes", self.count, self.element_bytes)?,
        }
        if let Some(operation) = Operation::from_code(self.operation) {
            write!(f, " with {}", operation.name())?;
        }
        if self.rooted != 0 {
            write!(f, " with root {}", self.root)?;
        }
        Ok(())
    }
}
