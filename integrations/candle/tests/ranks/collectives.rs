//! The forward pass of each call on tensors.

use candle_core::{D, DType, Device, Result, Tensor};
use ringway_candle::ringway::Op;

use crate::{assert_close, on_ranks, random, values};

const CPU: &Device = &Device::Cpu;

/// Small whole numbers, whose sums are exact in every type.
fn whole_numbers(rank: usize, dims: &[usize], dtype: DType) -> Result<Tensor> {
    ((random(rank, dims) + 1.0)? * 20.0)?.round()?.to_dtype(dtype)
}

/// Checks every call among three ranks, where rank r holds `of(r)`.
fn check_every_call(of: impl Fn(usize) -> Result<Tensor> + Sync) {
    on_ranks(3, |group| {
        let (rank, all) = (group.rank(), [of(0)?, of(1)?, of(2)?]);
        let (mine, sum) = (&all[rank], (&all[0] + &all[1] + &all[2])?);
        assert_close(&group.all_reduce(mine, Op::Sum)?, &sum);
        assert_close(
            &group.all_reduce(mine, Op::Max)?,
            &all[0].maximum(&all[1])?.maximum(&all[2])?,
        );
        for dim in 0..mine.rank() {
            let block = group.block(mine.dim(dim)?);
            let cut = |whole: &Tensor| whole.narrow(dim, block.start, block.len());
            assert_close(&group.all_gather(mine, dim)?, &Tensor::cat(&all, dim)?);
            assert_close(&group.reduce_scatter(mine, dim, Op::Sum)?, &cut(&sum)?);
            assert_close(&group.split(&sum, dim)?, &cut(&sum)?);
        }
        assert_close(&group.broadcast((rank != 0).then_some(mine), 1, CPU)?, &all[1]);
        match rank {
            0 => assert_close(&group.recv(2, 7, CPU)?, &all[2]),
            2 => group.send(mine, 0, 7)?,
            _ => {}
        }
        assert_close(mine, &of(rank)?);
        Ok(())
    });
}

#[test]
fn every_type_travels() {
    use DType::*;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64] {
        check_every_call(|rank| whole_numbers(rank, &[2, 7, 3], dtype));
    }
}

#[test]
fn views_and_scalars_travel() {
    check_every_call(|rank| random(rank, &[6, 4]).narrow(0, rank, 4));
    check_every_call(|rank| random(rank, &[4, 6]).narrow(1, 1, 4));
    check_every_call(|rank| random(rank, &[3, 4, 5]).permute((2, 0, 1)));
    check_every_call(|rank| random(rank, &[1, 4]).broadcast_as((5, 4)));
    check_every_call(|rank| random(rank, &[3]).get(2));
}

#[test]
fn wide_rows_travel() {
    check_every_call(|rank| whole_numbers(rank, &[3, 1000], DType::F32));
}

#[test]
fn an_empty_block_can_be_computed_with() {
    on_ranks(3, |group| {
        let block = group.split(&random(0, &[4, 2]).t()?.narrow(0, 1, 1)?, 0)?;
        assert_eq!(block.sqr()?.contiguous()?.elem_count(), [4, 0, 0][group.rank()]);
        let block = group.split(&random(0, &[2, 1, 3]).narrow(0, 1, 1)?.narrow(2, 2, 1)?, 0)?;
        assert_eq!(block.sqr()?.elem_count(), [1, 0, 0][group.rank()]);
        Ok(())
    });
}

#[test]
fn a_tensor_of_many_segments_travels() {
    on_ranks(2, |group| {
        let whole = Tensor::arange(0u32, 300 * 1001, CPU)?.reshape((300, 1001))?;
        let block = group.reduce_scatter(&whole, 1, Op::Max)?;
        assert!(values(&group.all_gather(&block, 1)?) == values(&whole));
        match group.rank() {
            0 => group.send(&whole, 1, 0)?,
            _ => assert!(values(&group.recv(0, 0, CPU)?) == values(&whole)),
        }
        Ok(())
    });
}

#[test]
fn blocks_may_be_uneven_or_empty() {
    on_ranks(4, |group| {
        let rank = group.rank();
        assert_eq!(group.block(6), [0..2, 2..4, 4..5, 5..6][rank]);
        let whole = random(0, &[3, 6]);
        let (start, length) = [(0, 1), (1, 0), (1, 5), (6, 0)][rank];
        assert_close(&group.all_gather(&whole.narrow(1, start, length)?, D::Minus1)?, &whole);

        let empty = whole.narrow(0, 3, 0)?.narrow(1, 2, 4)?;
        assert_eq!(group.all_reduce(&empty, Op::Sum)?.dims(), [0, 4]);
        assert_eq!(group.all_gather(&empty, 1)?.dims(), [0, 16]);
        assert_eq!(group.reduce_scatter(&empty, 1, Op::Sum)?.dims(), [0, 1]);
        assert_eq!(group.broadcast(Some(&empty), 3, CPU)?.dims(), [0, 4]);
        Ok(())
    });
}
