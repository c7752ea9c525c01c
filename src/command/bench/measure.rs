//! Timing and checking one case, out of place and in place.

use std::time::Instant;

use crate::{Group, Op, Result};

use super::args::Args;
use super::collective::{Block, Calls, Case, Placement, Source};
use super::memory::{self, Buffers};
use super::number::{ForType, Number};
use super::pattern::{Pattern, count_nonzero};
use super::report::{Row, Timing};
use crate::command::failure::Failure;

pub struct Bench<'a, C> {
    args: &'a Args,
    world: &'a Group,
    calls: &'a C,
    buffers: Buffers,
    /// Never used twice, so that what an earlier call left behind cannot pass for a result.
    seed: u64,
}

impl<'a, C: Calls> Bench<'a, C> {
    pub fn new(
        args: &'a Args,
        world: &'a Group,
        calls: &'a C,
        ranks_on_host: usize,
    ) -> Result<Self, Failure> {
        let bytes = args.sizes().largest();
        memory::check_host(bytes, ranks_on_host)?;
        // No rank takes its memory until all have seen how much is free.
        world.barrier()?;
        let buffers = Buffers::new(bytes, (args.register == 1).then_some(world))?;
        Ok(Self { args, world, calls, buffers, seed: 0 })
    }

    pub fn measure(&mut self, case: &Case) -> Result<Row, Failure> {
        case.datatype.dispatch(Measure(self, case))
    }

    fn measure_in<T: Number>(
        &mut self,
        case: &Case,
        placement: Placement,
    ) -> Result<Timing, Failure> {
        let Self { args, world, calls, .. } = *self;
        let rank = world.rank();
        let expected = case.expected(rank, placement);
        let outputs = expected.iter().map(|block| block.count).sum();
        let (input, output) = self.buffers.view::<T>(case.input(rank).len(), outputs);
        let mut trial = Trial { calls, case, rank, placement, expected, input, output };
        let mut next_pattern = || {
            self.seed += 1;
            Pattern::new(case.inputs_for(), world.size(), self.seed)
        };

        // In place, each timed call reads the last one's result. Zero is the one value that every operation
        // maps to itself, where others would drift to infinity or to slow subnormals.
        let timed_pattern = matches!(placement, Placement::Out).then(&mut next_pattern);
        match &timed_pattern {
            Some(pattern) => trial.prepare(pattern),
            None => trial.output.fill(T::zeroed()),
        }
        let seconds = trial.time(args, world)?;
        let mut wrong = match &timed_pattern {
            _ if args.checks == 0 => 0,
            Some(pattern) => trial.count_wrong(pattern),
            None => count_nonzero(trial.output),
        };

        for _ in 0..args.checks {
            let pattern = next_pattern();
            trial.prepare(&pattern);
            calls.load([trial.input, trial.output])?;
            trial.repeat(1)?;
            calls.store([trial.input, trial.output])?;
            wrong += trial.count_wrong(&pattern);
        }
        self.agree(case, seconds, wrong)
    }

    /// The slowest rank's time, and the wrong elements of all.
    fn agree(&self, case: &Case, seconds: f64, wrong: u64) -> Result<Timing, Failure> {
        let (mut slowest, mut total) = ([seconds], [wrong]);
        self.world.all_reduce(&mut slowest[..], Op::Max)?;
        self.world.all_reduce(&mut total[..], Op::Sum)?;
        // The total comes from the code under test, so a faulty allreduce must not hide this rank's own count.
        let wrong = (self.args.checks > 0).then_some(total[0].max(wrong));
        Ok(Timing::new(case, slowest[0], wrong))
    }
}

/// One rank's buffers for one case in one placement.
struct Trial<'a, C, T> {
    calls: &'a C,
    case: &'a Case,
    rank: usize,
    placement: Placement,
    expected: Vec<Block>,
    /// A call in place uses only the output.
    input: &'a mut [T],
    output: &'a mut [T],
}

impl<C: Calls, T: Number> Trial<'_, C, T> {
    fn prepare(&mut self, pattern: &Pattern<T>) {
        pattern.poison(&self.expected, self.output);
        match self.placement {
            Placement::Out => pattern.fill(self.rank, self.input),
            Placement::In => pattern.fill(self.rank, &mut self.output[self.case.input(self.rank)]),
        }
    }

    /// Out of place, an element of the input that has changed is wrong too.
    fn count_wrong(&self, pattern: &Pattern<T>) -> u64 {
        let in_output = pattern.count_wrong(&self.expected, self.output);
        let own = Block { source: Source::Rank(self.rank), start: 0, count: self.input.len() };
        match self.placement {
            Placement::Out => in_output + pattern.count_wrong(&[own], self.input),
            Placement::In => in_output,
        }
    }

    /// This rank's mean seconds per call.
    fn time(&mut self, args: &Args, world: &Group) -> Result<f64, Failure> {
        self.calls.load([self.input, self.output])?;
        self.repeat(args.warmups)?;
        world.barrier()?;
        let start = Instant::now();
        self.repeat(args.iterations)?;
        let elapsed = start.elapsed();
        // A rank that began to check now would take a core from those that are still timing.
        world.barrier()?;
        self.calls.store([self.input, self.output])?;
        Ok(elapsed.as_secs_f64() / args.iterations as f64)
    }

    fn repeat(&mut self, count: usize) -> Result<()> {
        let input = matches!(self.placement, Placement::Out).then_some(&*self.input);
        (0..count).try_for_each(|_| self.calls.call(self.case, input, self.output))
    }
}

struct Measure<'m, 'a, C>(&'m mut Bench<'a, C>, &'m Case);

impl<C: Calls> ForType for Measure<'_, '_, C> {
    type Output = Result<Row, Failure>;

    fn run<T: Number>(self) -> Self::Output {
        let Self(bench, case) = self;
        let out_of_place = bench.measure_in::<T>(case, Placement::Out)?;
        let in_place =
            case.collective.has_in_place().then(|| bench.measure_in::<T>(case, Placement::In));
        Ok(Row::new(case, out_of_place, in_place.transpose()?))
    }
}
