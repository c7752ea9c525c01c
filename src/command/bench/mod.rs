//! `ringway bench`: times a collective over a range of sizes, and checks its results.

mod args;
mod collective;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod measure;
mod memory;
mod number;
mod pattern;
mod report;
mod table;

use std::io::{self, Write};
use std::path::Path;

use crate::Group;

pub use self::args::Args;
use self::collective::Calls;
use self::device::Device;
use self::measure::Bench;
use self::report::Report;
use crate::command::failure::{ExitCode, Failure};
use crate::command::gpus::Gpu;
use crate::command::json;
use crate::command::run::{Job, LauncherStore, Place, Slots};

const WRONG_ELEMENTS: u8 = 3;

pub fn main(args: Args) -> Result<ExitCode, Failure> {
    args.validate()?;
    if let Some(place) =
        (!args.launched).then(|| args.hosts.place(args.ranks, Slots::All)).transpose()?.flatten()
    {
        return launch(&args, place);
    }
    let world = match args.hosts.are_given() {
        true => Group::builder().store(LauncherStore::open()?).build()?,
        false => Group::from_env()?,
    };
    let out: &mut dyn Write = if world.rank() == 0 { &mut io::stdout() } else { &mut io::sink() };
    let outcome = on_device(&args, &world, out);
    let closed = world.close();
    outcome?;
    closed?;
    Ok(0)
}

fn launch(args: &Args, place: Place) -> Result<ExitCode, Failure> {
    // Each rank checks these too, but here a mistake is reported once and not N times.
    args.validate_for(place.ranks())?;
    if let Place::Here { ranks } = place {
        memory::check_host(args.sizes().largest(), ranks)?;
    }
    args.json.as_deref().map(json::check).transpose()?;

    Job::of_this_command(place).launch(|code, remains| {
        let saved = args
            .json
            .as_deref()
            .zip(remains.reports().next())
            .map(|(path, (_, text))| json::write_text(path, &text));
        saved.transpose().map(|_| code)
    })
}

/// Through ssh, the file belongs on the launcher's host.
fn save(args: &Args, path: &Path, report: &Report) -> Result<(), Failure> {
    match args.hosts.are_given() {
        true => LauncherStore::open()?.leave_report(0, &json::pretty(report)?),
        false => json::write(path, report),
    }
}

fn on_device(args: &Args, world: &Group, out: &mut dyn Write) -> Result<(), Failure> {
    let gpus = match args.device {
        Device::Cpu => Vec::new(),
        Device::Cuda => device::choose_gpus(world)?,
    };
    #[cfg(feature = "cuda")]
    if let Some(gpu) = gpus.get(world.rank()) {
        let calls = cuda::OnGpu::new(world, gpu.ordinal, args.sizes().largest())?;
        return run_rank(args, world, gpus, &calls, out);
    }
    run_rank(args, world, gpus, world, out)
}

/// One rank's share of the run. `gpus` has every rank's, or none.
fn run_rank(
    args: &Args,
    world: &Group,
    gpus: Vec<Gpu>,
    calls: &impl Calls,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    args.validate_for(world.size())?;
    let json = args.json.as_deref().filter(|_| world.rank() == 0);
    json.filter(|_| !args.hosts.are_given()).map(json::check).transpose()?;
    let mut report = Report::new(args, world, gpus);
    let neighbours = report.ranks_on_host_of(world.rank());
    let mut bench = Bench::new(args, world, calls, neighbours)?;

    let mut print = |text: String| out.write_all(text.as_bytes()).map_err(Failure::output);
    print(table::header(args, &report))?;
    for cycle in 1.. {
        for case in args.cases(world.size()) {
            let row = bench.measure(&case)?;
            // Links are made when they are first needed.
            if report.links.is_none() {
                report.survey_links(world)?;
                print(table::titles(&report))?;
            }
            print(table::row(&row))?;
            report.add(row, json.is_some());
        }
        if cycle == args.cycles || (args.cycles == 0 && report.wrong() > 0) {
            break;
        }
    }
    let at_first = table::interfaces(&report);
    report.survey_links(world)?;
    print(Some(table::interfaces(&report)).filter(|now| *now != at_first).unwrap_or_default())?;
    print(table::footer(&report))?;
    let saved = json.map(|path| save(args, path, &report)).transpose();
    // A rank that failed before this point would have the launcher cut rank 0's report short.
    world.barrier()?;
    saved?;
    match report.wrong() {
        0 => Ok(()),
        wrong => Err(Failure::with_code(WRONG_ELEMENTS, format!("wrong elements: {wrong}"))),
    }
}

#[cfg(test)]
mod tests {
    use crate::Error;
    use clap::Parser;

    use super::collective::Case;
    use super::number::Number;
    use super::*;
    use crate::command::Command;

    /// A group whose calls go wrong in a chosen way.
    struct Faulty(Group, Fault);

    enum Fault {
        None,
        FlipsABitInPlace,
        FlipsABitOutOfPlace,
        WritesNothing,
    }

    impl Calls for Faulty {
        fn call<T: Number>(
            &self,
            case: &Case,
            from: Option<&[T]>,
            to: &mut [T],
        ) -> Result<(), Error> {
            if let Fault::WritesNothing = self.1 {
                return Ok(());
            }
            self.0.call(case, from, to)?;
            if let (Fault::FlipsABitInPlace, None) | (Fault::FlipsABitOutOfPlace, Some(_)) =
                (&self.1, from)
            {
                *bytemuck::cast_slice_mut::<T, u8>(to).last_mut().unwrap() ^= 1;
            }
            Ok(())
        }
    }

    /// The exit code, and the two `#wrong` columns.
    fn run(fault: Fault, flags: &str) -> (u8, [String; 2]) {
        let line = format!("ringway bench -b 64K -e 64K -w 0 {flags}");
        let Command::Bench(args) = Command::parse_from(line.split_whitespace()) else { panic!() };
        let world = Group::local(1).unwrap().remove(0);
        let mut table = Vec::new();
        let outcome =
            run_rank(&args, &world, Vec::new(), &Faulty(world.clone(), fault), &mut table);
        let table = String::from_utf8(table).unwrap();
        assert_eq!(table.contains("FAILED"), outcome.is_err());
        let row = table.lines().find(|line| !line.starts_with('#')).unwrap();
        let cells: Vec<_> = row.split_whitespace().collect();
        (outcome.err().map_or(0, |failure| failure.code), [cells[8].into(), cells[12].into()])
    }

    #[test]
    fn a_wrong_element_is_counted_and_fails_the_run() {
        // With an even number of timed calls in place, the flips cancel and only the check sees one.
        assert_eq!(run(Fault::None, "-n 2"), (0, ["0".into(), "0".into()]));
        assert_eq!(run(Fault::FlipsABitInPlace, "-n 2"), (3, ["0".into(), "1".into()]));
        assert_eq!(run(Fault::FlipsABitInPlace, "-n 2 -c 5"), (3, ["0".into(), "5".into()]));
    }

    #[test]
    fn the_result_of_the_timed_calls_is_checked_too() {
        assert_eq!(run(Fault::FlipsABitInPlace, "-n 1"), (3, ["0".into(), "2".into()]));
        assert_eq!(run(Fault::FlipsABitOutOfPlace, "-n 2"), (3, ["2".into(), "0".into()]));
    }

    #[test]
    fn an_untouched_output_is_wrong_throughout() {
        assert_eq!(run(Fault::WritesNothing, "").1[0], (2 * 16384).to_string());
    }

    #[test]
    fn an_endless_run_stops_at_a_wrong_element() {
        assert_eq!(run(Fault::FlipsABitOutOfPlace, "-N 0").0, 3);
    }
}
