//! How a tensor is divided among ranks along one dimension.
//!
//! The dimensions before that one make *rows*. In memory, each row holds a piece of every rank's block, whereas
//! ringway counts through one whole block after another:
//!
//! ```text
//! in memory     row 0: a a b b c    row 1: A A B B C
//! for ringway   rank 0: a a A A     rank 1: b b B B     rank 2: c C
//! ```

use std::ops::Range;

use candle_core::{Result, Shape, Tensor};

pub(super) struct Blocks {
    /// The shape of the whole tensor.
    dims: Vec<usize>,
    dim: usize,
    /// Each rank's length along `dim`.
    lengths: Vec<usize>,
}

impl Blocks {
    /// Divides a tensor of `dims` as evenly as can be.
    pub fn even(dims: &[usize], dim: usize, ranks: usize) -> Self {
        let (each, spare) = (dims[dim] / ranks, dims[dim] % ranks);
        Self::of_lengths(
            dims,
            dim,
            (0..ranks).map(|rank| each + usize::from(rank < spare)).collect(),
        )
    }

    /// Joins blocks that have `lengths` along `dim`, and otherwise `dims`.
    pub fn of_lengths(dims: &[usize], dim: usize, lengths: Vec<usize>) -> Self {
        let mut dims = dims.to_vec();
        dims[dim] = lengths.iter().sum();
        Self { dims, dim, lengths }
    }

    pub fn whole_shape(&self) -> Shape {
        Shape::from_dims(&self.dims)
    }

    pub fn shape_of(&self, rank: usize) -> Shape {
        let mut dims = self.dims.clone();
        dims[self.dim] = self.lengths[rank];
        dims.into()
    }

    /// Where the block of `rank` lies along the dimension.
    pub fn range(&self, rank: usize) -> Range<usize> {
        let start = self.lengths[..rank].iter().sum();
        start..start + self.lengths[rank]
    }

    /// A view of the block of `rank`.
    pub fn narrow(&self, whole: &Tensor, rank: usize) -> Result<Tensor> {
        let range = self.range(rank);
        match range.len() {
            // The offset of an empty view may lie beyond its storage, where candle's kernels panic.
            0 => Tensor::zeros(self.shape_of(rank), whole.dtype(), whole.device()),
            length => whole.narrow(self.dim, range.start, length),
        }
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    pub fn rows(&self) -> usize {
        self.dims[..self.dim].iter().product()
    }

    /// How many elements of a row each rank has.
    pub fn widths(&self) -> impl Iterator<Item = usize> {
        let inner: usize = self.dims[self.dim + 1..].iter().product();
        self.lengths.iter().map(move |length| length * inner)
    }

    /// How many elements each rank has.
    pub fn counts(&self) -> Vec<usize> {
        let rows = self.rows();
        self.widths().map(|width| rows * width).collect()
    }

    /// Calls `visit` with where each piece lies in memory, and where it lies in ringway's order.
    pub fn for_each_piece(&self, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let (rows, row_width) = (self.rows(), self.widths().sum::<usize>());
        let (mut column, mut ordered) = (0, 0);
        for width in self.widths() {
            for start in (0..rows).map(|row| row * row_width + column) {
                visit(start..start + width, ordered..ordered + width);
                ordered += width;
            }
            column += width;
        }
    }

    /// Cuts the memory of the whole tensor into its pieces, in ringway's order.
    pub fn pieces<S>(&self, mut whole: S, split_at: impl Fn(S, usize) -> (S, S)) -> Vec<S> {
        let mut by_rank = Vec::from_iter(self.lengths.iter().map(|_| Vec::new()));
        for _ in 0..self.rows() {
            for (pieces, width) in by_rank.iter_mut().zip(self.widths()) {
                let piece;
                (piece, whole) = split_at(whole, width);
                pieces.push(piece);
            }
        }
        by_rank.into_iter().flatten().collect()
    }
}
