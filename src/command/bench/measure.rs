//! Timing and checking one case, out of place and in place.

use std::time::Instant;

use crate::{Group, Op, Result};

use super::args::Args;
use super::collective::{Block, Calls, Case, Placement, Source};
use super::memory::{self, Buffers};
use super::number::{ForType, Number};
use super::pattern::{Pattern, count_nonzero};
use super::report::{Row, Sample};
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

    fn out_of_place<T: Number>(&mut self, case: &Case) -> Result<Sample, Failure> {
        let mut pattern = self.prepare_out_of_place::<T>(case);
        let seconds = self.time::<T>(case, Placement::Out)?;
        let mut wrong = 0;
        if self.args.checks > 0 {
            wrong += self.check_out_of_place(case, &pattern);
        }
        for _ in 0..self.args.checks {
            pattern = self.prepare_out_of_place(case);
            self.call_once::<T>(case, Placement::Out)?;
            wrong += self.check_out_of_place(case, &pattern);
        }
        self.agree(seconds, wrong)
    }

    fn prepare_out_of_place<T: Number>(&mut self, case: &Case) -> Pattern<T> {
        let pattern = self.next_pattern(case);
        let rank = self.world.rank();
        let (input, output) = self.view(case, Placement::Out);
        pattern.fill(rank, input);
        pattern.poison(&case.expected(rank, Placement::Out), output);
        pattern
    }

    /// An element of the input that has changed is wrong too.
    fn check_out_of_place<T: Number>(&mut self, case: &Case, pattern: &Pattern<T>) -> u64 {
        let rank = self.world.rank();
        let (input, output) = self.view(case, Placement::Out);
        let own = Block { source: Source::Rank(rank), start: 0, count: input.len() };
        pattern.count_wrong(&case.expected(rank, Placement::Out), output)
            + pattern.count_wrong(&[own], input)
    }

    fn in_place<T: Number>(&mut self, case: &Case) -> Result<Sample, Failure> {
        // Each timed call reads the last one's result. Zero is the one value that every operation
        // maps to itself, where others would drift to infinity or to slow subnormals.
        self.output(case).fill(T::zeroed());
        let seconds = self.time::<T>(case, Placement::In)?;
        let mut wrong = 0;
        if self.args.checks > 0 {
            wrong += count_nonzero::<T>(self.output(case));
        }
        let rank = self.world.rank();
        let expected = case.expected(rank, Placement::In);
        for _ in 0..self.args.checks {
            let pattern = self.next_pattern::<T>(case);
            pattern.poison(&expected, self.output(case));
            pattern.fill(rank, &mut self.output(case)[case.input(rank)]);
            self.call_once::<T>(case, Placement::In)?;
            wrong += pattern.count_wrong(&expected, self.output(case));
        }
        self.agree(seconds, wrong)
    }

    /// This rank's mean seconds per call.
    fn time<T: Number>(&mut self, case: &Case, placement: Placement) -> Result<f64, Failure> {
        self.load::<T>(case, placement)?;
        self.repeat::<T>(case, placement, self.args.warmups)?;
        self.world.barrier()?;
        let start = Instant::now();
        self.repeat::<T>(case, placement, self.args.iterations)?;
        let elapsed = start.elapsed();
        // A rank that began to check now would take a core from those that are still timing.
        self.world.barrier()?;
        self.store::<T>(case, placement)?;
        Ok(elapsed.as_secs_f64() / self.args.iterations as f64)
    }

    fn call_once<T: Number>(&mut self, case: &Case, placement: Placement) -> Result<(), Failure> {
        self.load::<T>(case, placement)?;
        self.repeat::<T>(case, placement, 1)?;
        self.store::<T>(case, placement)
    }

    fn load<T: Number>(&mut self, case: &Case, placement: Placement) -> Result<(), Failure> {
        let under_test = self.calls;
        let (input, output) = self.view::<T>(case, placement);
        under_test.load([input, output])
    }

    fn store<T: Number>(&mut self, case: &Case, placement: Placement) -> Result<(), Failure> {
        let under_test = self.calls;
        under_test.store(self.view::<T>(case, placement).into())
    }

    fn repeat<T: Number>(&mut self, case: &Case, placement: Placement, calls: usize) -> Result<()> {
        let under_test = self.calls;
        let (input, output) = self.view::<T>(case, placement);
        let input = matches!(placement, Placement::Out).then_some(&*input);
        (0..calls).try_for_each(|_| under_test.call(case, input, output))
    }

    /// The slowest rank's time, and the wrong elements of all.
    fn agree(&self, seconds: f64, wrong: u64) -> Result<Sample, Failure> {
        let (mut slowest, mut total) = ([seconds], [wrong]);
        self.world.all_reduce(&mut slowest[..], Op::Max)?;
        self.world.all_reduce(&mut total[..], Op::Sum)?;
        // The total comes from the code under test, so a faulty allreduce must not hide this rank's own count.
        let wrong = (self.args.checks > 0).then_some(total[0].max(wrong));
        Ok(Sample { seconds: slowest[0], wrong })
    }

    fn next_pattern<T: Number>(&mut self, case: &Case) -> Pattern<T> {
        self.seed += 1;
        Pattern::new(case.inputs_for(), self.world.size(), self.seed)
    }

    /// The buffer of a call in place.
    fn output<T: Number>(&mut self, case: &Case) -> &mut [T] {
        self.view(case, Placement::In).1
    }

    fn view<T: Number>(&mut self, case: &Case, placement: Placement) -> (&mut [T], &mut [T]) {
        let rank = self.world.rank();
        let outputs = case.expected(rank, placement).iter().map(|block| block.count).sum();
        self.buffers.view(case.input(rank).len(), outputs)
    }
}

struct Measure<'m, 'a, C>(&'m mut Bench<'a, C>, &'m Case);

impl<C: Calls> ForType for Measure<'_, '_, C> {
    type Output = Result<Row, Failure>;

    fn run<T: Number>(self) -> Self::Output {
        let Self(bench, case) = self;
        let out_of_place = bench.out_of_place::<T>(case)?;
        let in_place = case.collective.has_in_place().then(|| bench.in_place::<T>(case));
        Ok(Row::new(case, out_of_place, in_place.transpose()?))
    }
}
