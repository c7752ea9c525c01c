//! What a framework provides.

use crate::Parameter;

/// A framework's own error. It becomes an [`Error`](crate::Error) of the kind
/// [`Framework`](crate::ErrorKind::Framework).
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A tensor for each parameter of a model: the weights, or their gradients.
///
/// A tensor travels whole through host memory, as its elements in row-major order and in the host's
/// byte order. Each call of a [`Replica`](crate::Replica) begins with [`describe`](Self::describe),
/// and an `index` is a position in the list that this returned. A tensor is read at most once in a
/// call, and then written at most once.
///
/// An error from any method aborts the group, so that no other rank is left waiting.
pub trait Tensors {
    /// Lists the parameters, in any order: ranks match them by name. One that is shared between
    /// layers is listed once.
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause>;

    /// Whether this rank has a gradient for the parameter. It is asked only when averaging, and a
    /// gradient that is absent is not read.
    fn is_present(&self, index: usize) -> bool {
        let _ = index;
        true
    }

    /// Fills `bytes`, which has the length that was described and is never empty, from the tensor.
    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause>;

    /// Replaces the tensor with `bytes`, or creates it if it was absent.
    ///
    /// They have the length that was described, which may be zero. They come from other ranks, so
    /// check them before they become a type with invalid values, such as `bool`.
    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause>;
}
