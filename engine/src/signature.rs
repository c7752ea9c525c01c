//! What a call asks for, in the form that every message carries.

use std::fmt;

use bincode::{Decode, Encode};
use bytemuck::{Pod, Zeroable};
use ringway_base::digest;
use ringway_collectives::kernel::{ReduceOp, Scalar};
use ringway_collectives::schedule::Collective;
use ringway_collectives::{ByteFormat, Content};

use crate::operation::{Call, Combine, Sizing};

/// The arguments on which all ranks of a call must agree. A peer's may hold any bits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode, Pod, Zeroable)]
pub struct Signature {
    /// 0 for a call that was refused.
    collective: u8,
    /// The code of a [`Scalar`] or a [`ByteFormat`]; or 0 for a type that is only moved.
    scalar: u8,
    /// 0 where nothing is reduced.
    operation: u8,
    /// One of the `LENGTH_` constants.
    length: u8,
    /// One more than the root, or 0.
    root: u32,
    element_bytes: u32,
    /// A digest of the order in which the rank listed the group's members.
    order: u32,
    count: u64,
    /// A digest of the uneven counts and the scale factor.
    detail: u64,
}

const MESSAGE: u8 = u8::MAX;
const SCALED: u8 = u8::MAX - 1;
const CUSTOM: u8 = u8::MAX;

/// The count is that of the buffer, or of each rank's block.
const LENGTH_EVEN: u8 = 0;
/// It is the total of uneven blocks.
const LENGTH_UNEVEN: u8 = 1;
/// It is that of the one block that goes from the frame's sender to its receiver.
const LENGTH_PAIRWISE: u8 = 2;
/// The receivers do not know it.
const LENGTH_UNKNOWN: u8 = 3;

impl Signature {
    /// Stands in the order of calls for one whose arguments were invalid.
    pub fn refused() -> Self {
        Self::default()
    }

    #[inline]
    pub fn of(call: &Call, order: u32) -> Self {
        let (operation, mut detail) = match &call.combine {
            None => (0, 0),
            Some(Combine::Kernel(operation, kernel)) => {
                kernel.factor().map_or((*operation as u8, 0), |factor| (SCALED, factor.to_bits()))
            }
            Some(Combine::Custom(_)) => (CUSTOM, 0),
        };
        let (length, count) = match &call.edges {
            _ if call.sizing != Sizing::Known => (LENGTH_UNKNOWN, 0),
            None => (LENGTH_EVEN, call.content.count),
            Some(_) if call.collective == Collective::AllToAll => (LENGTH_PAIRWISE, 0),
            Some(edges) => {
                detail ^= digest(bytemuck::cast_slice(&edges.output));
                (LENGTH_UNEVEN, edges.output[edges.output.len() - 1])
            }
        };
        let (collective, root) = (call.collective as u8, call.root.map_or(0, |root| root + 1));
        let content = Self::message(Content { count, ..call.content }, order);
        Self { collective, operation, length, root, detail, ..content }
    }

    /// That of a message between two ranks.
    #[inline]
    pub fn message(content: Content, order: u32) -> Self {
        Self {
            collective: MESSAGE,
            scalar: match (content.format, content.scalar) {
                (Some(format), _) => format as u8,
                (None, scalar) => scalar.map_or(0, |scalar| scalar as u8),
            },
            element_bytes: content.element_bytes as u32,
            order,
            count: content.count as u64,
            ..Self::default()
        }
    }

    /// The digest of a sequence of signatures that ends with this one, given the digest of those before.
    #[inline]
    pub fn chain(self, digest: u64) -> u64 {
        let mix = |digest: u64, word: u64| {
            (digest.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.to_words().into_iter().fold(!digest, mix)
    }

    /// Whether its count differs from one pair of ranks to the next.
    pub fn is_pairwise(&self) -> bool {
        self.length == LENGTH_PAIRWISE
    }

    pub fn collective(&self) -> Option<Collective> {
        Collective::from_code(self.collective)
    }

    /// Takes the count of `theirs`, if counts differ from one pair of ranks to the next.
    pub fn against(self, theirs: Self) -> Self {
        if self.is_pairwise() { self.with_count(theirs.count) } else { self }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn with_count(self, count: u64) -> Self {
        Self { count, ..self }
    }

    #[inline]
    pub fn to_words(self) -> [u64; 4] {
        bytemuck::cast(self)
    }

    #[inline]
    pub fn from_words(words: [u64; 4]) -> Self {
        bytemuck::cast(words)
    }

    /// Whether both are real calls, made on lists of the same members in different orders.
    pub fn differs_in_order(&self, other: &Self) -> bool {
        self.order != other.order && self.collective != 0 && other.collective != 0
    }

    /// The most important thing in which two signatures differ.
    pub fn difference(&self, other: &Self) -> &'static str {
        if self.collective != other.collective {
            "collective"
        } else if (self.scalar, self.element_bytes) != (other.scalar, other.element_bytes) {
            "type"
        } else if self.length != other.length {
            "form"
        } else if self.count != other.count {
            "buffer length"
        } else if self.operation != other.operation {
            "operation"
        } else if self.root != other.root {
            "root"
        } else if self.length == LENGTH_UNEVEN {
            "counts"
        } else {
            "scale factor"
        }
    }
}

/// `all_reduce of 1000 f32 with sum`; or for a message, `1000 f32`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let collective = self.collective();
        match collective {
            Some(Collective::Barrier) => return f.write_str("barrier"),
            Some(collective) => write!(f, "{} of ", collective.name())?,
            None if self.collective == MESSAGE => {}
            None => return f.write_str("a call that was refused"),
        }
        let scalar = Scalar::from_code(self.scalar).map(Scalar::name);
        match scalar.or(ByteFormat::name_of(self.scalar)) {
            _ if self.length == LENGTH_UNKNOWN => f.write_str("bytes of unknown length")?,
            Some(name) => write!(f, "{} {name}", self.count)?,
            None => write!(f, "{} elements of {} bytes", self.count, self.element_bytes)?,
        }
        f.write_str(match self.length {
            LENGTH_EVEN if collective.is_some_and(Collective::has_blocks) => " a rank",
            LENGTH_UNEVEN => " in uneven blocks",
            LENGTH_PAIRWISE => " for this pair of ranks, in uneven blocks",
            _ => "",
        })?;
        match (ReduceOp::from_code(self.operation), self.operation) {
            (Some(operation), _) => write!(f, " with {}", operation.name())?,
            (_, SCALED) if self.length == LENGTH_EVEN => {
                write!(f, " with sum times {}", f64::from_bits(self.detail))?;
            }
            (_, SCALED) => f.write_str(" with a scaled sum")?,
            (_, CUSTOM) => f.write_str(" with a custom function")?,
            _ => {}
        }
        self.root.checked_sub(1).map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}
