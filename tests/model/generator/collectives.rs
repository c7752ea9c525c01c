//! Rounds of collectives. Each rank chooses for itself whether to block, and whether to work in place.

use ringway::Op;

use super::Generator;
use crate::program::{Action, Call, Collective, GroupId, Operation, Scalar, Shape};

const OPS: [Op; 8] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::And, Op::Or, Op::Xor];

impl Generator<'_> {
    pub(super) fn collective(&mut self, group: GroupId) {
        let (operation, shape) = (self.any_collective(group), self.rng.shape());
        self.on_all_ranks(group, operation, shape, Self::block_or_start);
    }

    /// An allreduce with the same type and length in every group.
    pub(super) fn plain_sum(&mut self, group: GroupId) {
        let sum = Operation::Collective(Collective::AllReduce { op: Op::Sum });
        self.on_all_ranks(group, sum, Shape { scalar: Scalar::U64, count: 4 }, Self::block);
    }

    pub(super) fn barrier_after_collectives(&mut self, group: GroupId) {
        for _ in 0..self.rng.within(1..4) {
            let (operation, shape) = (self.any_collective(group), self.rng.shape());
            self.on_all_ranks(group, operation, shape, Self::start);
        }
        let nothing = Shape { scalar: Scalar::U8, count: 0 };
        self.on_all_ranks(group, Operation::Barrier, nothing, Self::block);
        for handle in self.handles.clone() {
            let call = self.thread.call(handle);
            if call.group == group && call.operation.is_collective() {
                self.push_on(handle, Action::AssertFinished(handle));
            }
        }
    }

    /// One rank calls nothing until each of the others has started `held` collectives.
    pub(super) fn burst_of_collectives(&mut self, group: GroupId, held: usize, total: usize) {
        let ranks = self.rng.shuffled(0..self.size(group));
        let (late, early) = (ranks[0], &ranks[1..]);
        let calls: Vec<_> =
            (0..total).map(|_| (self.any_collective(group), self.rng.small_shape())).collect();
        for &rank in early {
            for (index, &(operation, shape)) in calls.iter().enumerate() {
                let call = self.part(group, rank, operation, shape);
                self.start(rank, call);
                if index + 1 == held {
                    self.hold_back(group, rank, late);
                }
            }
        }
        for (operation, shape) in calls {
            let call = self.part(group, late, operation, shape);
            if self.rng.one_in(100) { self.block(late, call) } else { self.start(late, call) }
        }
    }

    fn on_all_ranks(
        &mut self,
        group: GroupId,
        operation: Operation,
        shape: Shape,
        make: fn(&mut Self, usize, Call),
    ) {
        for rank in 0..self.size(group) {
            let call = self.part(group, rank, operation, shape);
            make(self, rank, call);
        }
    }

    fn any_collective(&mut self, group: GroupId) -> Operation {
        let root = self.rng.below(self.size(group));
        let averages = self.ingredients.extreme_averages && self.rng.one_in(2);
        let op = if averages { Op::Avg } else { self.rng.pick(&OPS) };
        Operation::Collective(match self.rng.below(13) {
            0 => return Operation::Barrier,
            1 => return Operation::BroadcastBytes { root },
            2 => return Operation::AllGatherBytes,
            3 => Collective::Broadcast { root },
            4 => Collective::Reduce { op, root },
            5 => Collective::AllGather,
            6 => Collective::ReduceScatter { op },
            7 => Collective::Gather { root },
            8 => Collective::Scatter { root },
            9 => Collective::AllToAll,
            _ => Collective::AllReduce { op },
        })
    }

    /// One rank's call of a collective.
    fn part(&mut self, group: GroupId, rank: usize, operation: Operation, shape: Shape) -> Call {
        use Collective::*;

        let Operation::Collective(collective) = operation else {
            let most = if let Operation::Barrier = operation { 0 } else { shape.bytes() };
            let shape = Shape { scalar: Scalar::U8, count: self.rng.below(most + 1) };
            let buffer = self.rng.bytes(shape.count);
            return Call { group, operation, shape, input: None, buffer };
        };
        let size = self.size(group);
        let on_root = |root| if rank == root { size } else { 0 };
        let (input_blocks, output_blocks) = match collective {
            AllReduce { .. } | Broadcast { .. } | Reduce { .. } => (1, 1),
            AllGather => (1, size),
            ReduceScatter { .. } => (size, 1),
            Gather { root } => (1, on_root(root)),
            Scatter { root } => (on_root(root), 1),
            AllToAll => (size, size),
        };
        let in_place = self.rng.one_in(2);
        let blocks = if in_place { input_blocks.max(output_blocks) } else { input_blocks };
        let whole = Shape { count: blocks * shape.count, ..shape };
        let values = match collective {
            AllReduce { op: Op::Avg }
            | Reduce { op: Op::Avg, .. }
            | ReduceScatter { op: Op::Avg } => match self.ingredients.extreme_averages {
                true => self.rng.extreme_values(whole),
                false => self.rng.moderate_values(whole),
            },
            _ => self.rng.bytes(whole.bytes()),
        };
        let (input, buffer) = match in_place {
            true => (None, values),
            false => (Some(values), self.rng.bytes(output_blocks * shape.bytes())),
        };
        Call { group, operation, shape, input, buffer }
    }
}
