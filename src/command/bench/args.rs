//! The command line, with nccl-tests' names, and the cases that it asks for.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use super::collective::{Case, Collective, Reduction};
use super::device::Device;
use super::number::DataType;
use crate::command::failure::Failure;
use crate::command::run::{Hosts, parse_ranks};

const DEFAULT_MIN_BYTES: usize = 8;
const DEFAULT_MAX_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct Args {
    /// The collective to time
    #[arg(default_value = "all_reduce")]
    pub collective: Collective,

    /// Start N ranks [default: the slots of the hosts, or be one rank of a launched job]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,

    #[command(flatten)]
    pub hosts: Hosts,

    /// Marks the copies that this command starts, which get the same command line
    #[arg(long, hide = true)]
    pub launched: bool,

    /// Where the buffers are; with cuda, the ranks of a host take its GPUs in turn
    #[arg(long, default_value = "cpu")]
    pub device: Device,

    /// Also write the results to FILE
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// The smallest size; K, M and G are powers of 1024 [default: 8]
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", value_parser = parse_size)]
    min_bytes: Option<usize>,

    /// The largest size [default: 64M]
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<usize>,

    /// Multiply the size by N at each step
    #[arg(short, long = "stepfactor", value_name = "N", default_value_t = 2, value_parser = at_least::<2>)]
    factor: usize,

    /// Add SIZE at each step instead
    #[arg(short, long = "stepbytes", value_name = "SIZE", value_parser = parse_size, conflicts_with = "factor")]
    increment: Option<usize>,

    /// Timed calls for each size
    #[arg(short = 'n', long = "iters", value_name = "N", default_value_t = 20, value_parser = at_least::<1>)]
    pub iterations: usize,

    /// Calls before the timed ones
    #[arg(short, long = "warmup_iters", value_name = "N", default_value_t = 5, value_parser = at_least::<0>)]
    pub warmups: usize,

    /// The type of the elements
    #[arg(short, long, value_name = "TYPE", default_value = "float", value_parser = one_or_all::<DataType>())]
    datatype: Choice<DataType>,

    /// The reduction
    #[arg(short, long, default_value = "sum", value_parser = one_or_all::<Reduction>())]
    op: Choice<Reduction>,

    /// The root of a collective that has one
    #[arg(short, long, value_name = "RANK", default_value_t = 0, value_parser = at_least::<0>)]
    root: usize,

    /// Checked calls for each size, on fresh inputs; 0 checks nothing
    #[arg(short, long = "check", value_name = "N", default_value_t = 1, value_parser = at_least::<0>)]
    pub checks: usize,

    /// 1 registers the buffers, so that verbs links send them without a copy
    #[arg(short = 'R', long = "local_register", value_name = "0|1", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    pub register: u8,

    /// Times to go through all the sizes; 0 is for ever
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value_t = 1, value_parser = at_least::<0>)]
    pub cycles: usize,

    /// Devices for each thread; only 1, for command lines made for nccl-tests
    #[arg(short = 'g', long = "ngpus", value_name = "1", value_parser = only_one)]
    _devices: Option<usize>,

    /// Threads for each process; only 1, likewise
    #[arg(short = 't', long = "nthreads", value_name = "1", value_parser = only_one)]
    _threads: Option<usize>,
}

impl Args {
    pub fn validate(&self) -> Result<(), Failure> {
        let Sizes { min, max, step } = self.sizes();
        if min > max {
            Err(Failure::usage(format!("-b ({min} bytes) is larger than -e ({max} bytes)")))
        } else if matches!(step, Step::Increment(0)) {
            Err(Failure::usage("-i must be at least 1 byte"))
        } else if self.cycles == 0 && self.json.is_some() {
            Err(Failure::usage("--json is written at the end, and a run with -N 0 has none"))
        } else if matches!(self.device, Device::Cuda) && !cfg!(feature = "cuda") {
            Err(Failure::usage("--device cuda: this ringway was built without the `cuda` feature"))
        } else {
            Ok(())
        }
    }

    pub fn validate_for(&self, ranks: usize) -> Result<(), Failure> {
        if self.root >= ranks {
            let (root, last) = (self.root, ranks - 1);
            return Err(Failure::usage(format!("-r is {root}, but the ranks are 0 to {last}")));
        }
        Ok(())
    }

    /// If only one bound is given, the other's default moves so as not to conflict with it.
    pub fn sizes(&self) -> Sizes {
        let max = self.max_bytes.unwrap_or(DEFAULT_MAX_BYTES.max(self.min_bytes.unwrap_or(0)));
        let min = self.min_bytes.unwrap_or(DEFAULT_MIN_BYTES.min(max));
        Sizes { min, max, step: self.increment.map_or(Step::Factor(self.factor), Step::Increment) }
    }

    /// The rows of one cycle, in order.
    pub fn cases(&self, ranks: usize) -> impl Iterator<Item = Case> {
        let &Self { collective, root, .. } = self;
        let ops = if collective.reduces() { &self.op.0[..] } else { &self.op.0[..1] };
        let sizes = self.sizes();
        self.datatype.0.iter().flat_map(move |&datatype| {
            ops.iter().flat_map(move |&op| {
                let counts = sizes
                    .iter()
                    .map(move |bytes| bytes / datatype.bytes() / collective.blocks(ranks));
                counts.map(move |count| Case { collective, datatype, op, root, ranks, count })
            })
        })
    }
}

/// In bytes.
#[derive(Clone, Copy, Serialize)]
pub struct Sizes {
    pub min: usize,
    pub max: usize,
    #[serde(flatten)]
    pub step: Step,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Factor(usize),
    Increment(usize),
}

impl Sizes {
    pub fn largest(self) -> usize {
        match self.step {
            Step::Factor(_) => self.iter().last().unwrap_or(self.min),
            Step::Increment(bytes) => self.max - (self.max - self.min) % bytes,
        }
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        let next = move |&size: &usize| match self.step {
            Step::Factor(factor) => size.checked_mul(factor).map(|next| next.max(1)),
            Step::Increment(bytes) => size.checked_add(bytes),
        };
        std::iter::successors(Some(self.min), next).take_while(move |&size| size <= self.max)
    }
}

/// The name of a value, on the command line and in the results.
pub fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Never empty.
#[derive(Clone)]
struct Choice<T>(Vec<T>);

fn one_or_all<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = Choice<T>> {
    let names = T::value_variants().iter().filter_map(T::to_possible_value);
    PossibleValuesParser::new(names.chain([PossibleValue::new("all")])).map(|name| {
        Choice(T::from_str(&name, false).map_or(T::value_variants().to_vec(), |one| vec![one]))
    })
}

fn at_least<const MIN: usize>(text: &str) -> Result<usize, String> {
    let number = text.parse().ok().filter(|&number| number >= MIN);
    number.ok_or_else(|| format!("expected a whole number from {MIN} up"))
}

fn only_one(text: &str) -> Result<usize, &'static str> {
    let number = text.parse().ok().filter(|&number| number == 1);
    number.ok_or("only 1 is supported, since each process is one rank; start more with --ranks")
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size in bytes, such as 512, 64K, 1.5M or 2G";
    let number = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return Err(EXPECTED),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| EXPECTED)? * f64::from(1 << shift);
    match bytes {
        _ if bytes >= isize::MAX as f64 => Err("no buffer can be that large"),
        0.0.. => Ok(bytes as usize),
        _ => Err(EXPECTED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("0", 0), ("8B", 8), ("64k", 65536), ("1.5M", 3 << 19), ("2 GiB", 2 << 30)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "K", "-1", "1X", "nan", "nan ", "inf", "1e30", "1,5M", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn steps_start_from_zero_and_never_overflow() {
        let check = |min, max, step, expected: &[usize]| {
            let sizes = Sizes { min, max, step };
            assert_eq!(sizes.iter().collect::<Vec<_>>(), expected);
            assert_eq!(Some(&sizes.largest()), expected.last());
        };
        check(0, 20, Step::Factor(4), &[0, 1, 4, 16]);
        check(3, 14, Step::Increment(5), &[3, 8, 13]);
        check(8, 99, Step::Factor(usize::MAX), &[8]);
    }
}
