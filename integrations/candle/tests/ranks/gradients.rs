//! Each call's backward pass, against one process that does all the ranks' work.

use candle_core::{Result, Tensor, Var};
use ringway_candle::TensorGroup;
use ringway_candle::ringway::Op;

use crate::{assert_close, on_ranks, random};

/// Four ranks divide these lengths unevenly, and the second leaves two ranks with nothing.
const DIMS: &[usize] = &[5, 2, 7];

/// Runs `body` on groups of several sizes, for each dimension.
fn for_each_dim(body: impl Fn(&TensorGroup, usize) -> Result<()> + Sync) {
    for size in [1, 2, 4] {
        on_ranks(size, |group| (0..DIMS.len()).try_for_each(|dim| body(group, dim)));
    }
}

/// A loss that gives each element a gradient of its own, and differs with `seed`.
fn loss(tensor: &Tensor, seed: usize) -> Result<Tensor> {
    (tensor.sqr()? * random(("loss", seed), tensor.dims()))?.sum_all()
}

/// A variable for each rank.
fn variables(group: &TensorGroup) -> Result<Vec<Var>> {
    (0..group.size()).map(|rank| Var::from_tensor(&random(rank, DIMS))).collect()
}

fn sum(terms: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    terms.reduce(|a, b| a? + b?).unwrap()
}

fn gradient(loss: Result<Tensor>, of: &Tensor) -> Result<Tensor> {
    Ok(loss?.backward()?.remove(of).unwrap())
}

fn own_block(group: &TensorGroup, whole: &Tensor, dim: usize) -> Result<Tensor> {
    let block = group.block(DIMS[dim]);
    whole.narrow(dim, block.start, block.len())
}

#[test]
fn all_reduce_passes_the_gradient_on() {
    on_ranks(3, |group| {
        let all = variables(group)?;
        let (mine, total) =
            (&all[group.rank()], sum(all.iter().map(|var| Ok(var.as_tensor().clone())))?);
        for (op, alone) in [(Op::Sum, total.clone()), (Op::Avg, (total / 3.0)?)] {
            let found = gradient(loss(&group.all_reduce(mine, op)?, 0), mine)?;
            assert_close(&found, &gradient(loss(&alone, 0), mine)?);
        }
        let error = group.all_reduce(mine, Op::Max)?.backward().unwrap_err().to_string();
        assert!(error.contains("Max has no gradient"), "{error}");
        Ok(())
    });
}

#[test]
fn all_reduce_gradient_sums_the_gradients_of_every_use() {
    on_ranks(3, |group| {
        let shared = Var::from_tensor(&random(0, DIMS))?;
        let view = shared.narrow(0, 1, 3)?.t()?;
        let marked = group.all_reduce_gradient(&view)?;
        assert_close(&marked, &view);
        let alone = sum((0..3).map(|rank| loss(&view, rank)));
        assert_close(&gradient(loss(&marked, group.rank()), &shared)?, &gradient(alone, &shared)?);
        Ok(())
    });
}

#[test]
fn all_gather_splits_or_reduces_the_gradient() {
    for_each_dim(|group, dim| {
        let whole = Var::from_tensor(&random(0, DIMS))?;
        let mine = Var::from_tensor(&random(0, own_block(group, &whole, dim)?.dims()))?;
        whole.set(&group.all_gather(&mine.detach(), dim)?)?;

        let found = gradient(loss(&group.all_gather(&mine, dim)?, 0), &mine)?;
        assert_close(&found, &own_block(group, &gradient(loss(&whole, 0), &whole)?, dim)?);

        let gathered = group.all_gather_reducing_gradient(&mine, dim)?;
        let alone = gradient(sum((0..group.size()).map(|rank| loss(&whole, rank))), &whole)?;
        assert_close(
            &gradient(loss(&gathered, group.rank()), &mine)?,
            &own_block(group, &alone, dim)?,
        );
        Ok(())
    });
}

/// This rank's part of `loss(whole, 0)`, given its block.
fn loss_of_block(group: &TensorGroup, block: &Tensor, dim: usize) -> Result<Tensor> {
    (block.sqr()? * own_block(group, &random(("loss", 0usize), DIMS), dim)?)?.sum_all()
}

#[test]
fn split_gathers_the_gradient() {
    for_each_dim(|group, dim| {
        let shared = Var::from_tensor(&random(0, DIMS))?;
        let found = gradient(loss_of_block(group, &group.split(&shared, dim)?, dim), &shared)?;
        assert_close(&found, &gradient(loss(&shared, 0), &shared)?);
        Ok(())
    });
}

#[test]
fn reduce_scatter_gathers_the_gradient() {
    for_each_dim(|group, dim| {
        let all = variables(group)?;
        let (mine, total) =
            (&all[group.rank()], sum(all.iter().map(|var| Ok(var.as_tensor().clone())))?);
        for (op, alone) in [(Op::Sum, total.clone()), (Op::Avg, (total / group.size() as f64)?)] {
            let found =
                gradient(loss_of_block(group, &group.reduce_scatter(mine, dim, op)?, dim), mine)?;
            assert_close(&found, &gradient(loss(&alone, 0), mine)?);
        }
        Ok(())
    });
}

/// The branches exchange gradients of one shape, in an order that only candle decides.
#[test]
fn a_metric_that_only_one_rank_tracks_does_not_disturb_the_gradients() {
    on_ranks(2, |group| {
        let input = Var::from_tensor(&random(0, &[4]))?;
        let metric = if group.rank() == 0 { input.sum_all()? } else { random(0, &[]) };
        group.all_reduce(&metric, Op::Sum)?;
        let found = gradient(group.all_reduce_gradient(&input)?.sum_all(), &input)?;
        assert_close(&found, &(input.ones_like()? * 2.0)?);
        Ok(())
    });
}

#[test]
fn parallel_mlps_give_the_gradients_of_one_process() {
    const HIDDEN: usize = 7;
    on_ranks(3, |group| {
        let input = Var::from_tensor(&random("input", &[5, 4]))?;
        let weights =
            |name, dims| (0..6).map(move |index| Var::from_tensor(&random((name, index), dims)));
        let ups = weights("up", &[4, HIDDEN]).collect::<Result<Vec<_>>>()?;
        let downs = weights("down", &[HIDDEN, 4]).collect::<Result<Vec<_>>>()?;
        let gradients = |mlp: &dyn Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>| {
            let mut state = input.as_tensor().clone();
            for layer in [0..3, 3..6] {
                state =
                    (sum(layer.map(|branch| mlp(&state, &ups[branch], &downs[branch])))? * 0.2)?;
            }
            loss(&state, 0)?.backward()
        };
        let alone = gradients(&|state, up, down| state.matmul(up)?.tanh()?.matmul(down))?;
        let by_tensor = gradients(&|state, up, down| {
            let hidden = group.all_reduce_gradient(state)?.matmul(&group.split(up, 1)?)?.tanh()?;
            Ok(group.all_reduce(&hidden.matmul(&group.split(down, 0)?)?, Op::Sum)?)
        })?;
        let by_sequence = gradients(&|state, up, down| {
            let state = group.all_gather_reducing_gradient(&group.split(state, 0)?, 0)?;
            let term =
                state.matmul(&group.split(up, 1)?)?.tanh()?.matmul(&group.split(down, 0)?)?;
            Ok(group.all_gather(&group.reduce_scatter(&term, 0, Op::Sum)?, 0)?)
        })?;
        for var in ups.iter().chain(&downs).chain([&input]) {
            assert_close(by_tensor.get(var).unwrap(), alone.get(var).unwrap());
            assert_close(by_sequence.get(var).unwrap(), alone.get(var).unwrap());
        }
        Ok(())
    });
}
