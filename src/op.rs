//! The ways to combine ranks' values.

use ringway_collectives::kernel::ReduceOp;

/// How a reduction combines the ranks' values, element by element.
///
/// | | floats | integers | `bool` |
/// |---|---|---|---|
/// | `Sum`, `Prod` | yes | yes, wrapping | refused |
/// | `Avg` | yes | yes, exactly | refused |
/// | `Min`, `Max` | yes | yes | yes |
/// | `And`, `Or`, `Xor` | refused | yes | yes |
///
/// Sums and averages of `f16` and `bf16` are accumulated in `f32`.
///
/// ```
/// use ringway::{Group, Op};
///
/// let world = Group::from_env()?;
/// let mut overflowed = [false];
/// world.all_reduce(&mut overflowed, Op::Or)?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least. The result is NaN if any value is, and -0 is less than +0.
    Min,
    /// The greatest. The result is NaN if any value is.
    Max,
    /// The sum divided by the size of the group. For integers it is the true mean, rounded toward zero:
    /// they travel at twice their width, or at 32 bits if that is more. An `f16` average does not
    /// overflow on the way either.
    Avg,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl Op {
    #[inline]
    pub(crate) fn operation(self) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Prod => ReduceOp::Prod,
            Self::Min => ReduceOp::Min,
            Self::Max => ReduceOp::Max,
            Self::Avg => ReduceOp::Avg,
            Self::And => ReduceOp::And,
            Self::Or => ReduceOp::Or,
            Self::Xor => ReduceOp::Xor,
        }
    }
}
