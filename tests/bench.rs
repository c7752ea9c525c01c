//! `ringway bench`, through the real binary.

#![cfg(feature = "cli")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

const RINGWAY: &str = env!("CARGO_BIN_EXE_ringway");

fn bench(flags: &str) -> Command {
    let mut command = Command::new(RINGWAY);
    command.args(["bench", "-n", "2", "-w", "1"]).args(flags.split_whitespace());
    command
}

#[track_caller]
fn table(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

fn column(table: &str, index: usize) -> Vec<&str> {
    rows(table).iter().map(|row| row[index]).collect()
}

#[track_caller]
fn assert_all_right(table: &str, count: usize) {
    let rows = rows(table);
    assert_eq!(rows.len(), count, "{table}");
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "0" && row[12] == "0"), "{table}");
    assert!(table.contains("# Out of bounds values : 0 OK\n# Avg bus bandwidth"), "{table}");
}

#[track_caller]
fn assert_failed(output: &Output, code: i32, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    assert!(stderr.contains(words), "no {words:?} in: {stderr}");
}

fn files_in(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn the_default_is_a_checked_sum_of_floats() {
    let table = table(&mut bench("--ranks 4 -e 1M"));
    assert_all_right(&table, 18);
    assert_eq!(rows(&table)[0][..5], ["8", "2", "float", "sum", "-1"]);
    assert_eq!(table.lines().filter(|line| line.starts_with("#  Rank")).count(), 4);
}

#[test]
fn every_type_and_operation_is_exact() {
    for ranks in [1, 3, 6] {
        let table =
            table(&mut bench(&format!("--ranks {ranks} -d all -o all -b 24 -e 96K -f 4001")));
        assert_all_right(&table, 10 * 5 * 2);
    }
}

#[test]
fn broadcast_has_a_root_and_no_operation() {
    let table = table(&mut bench("broadcast --ranks 3 -r 2 -d all -o all -b 100K -e 100K"));
    assert_all_right(&table, 10);
    assert_eq!(rows(&table)[0][..5], ["102400", "102400", "int8", "none", "2"]);
}

#[test]
fn every_collective_is_exact_and_counts_as_nccl_tests_does() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.json");
    let (whole, blocks) = (["400004", "100001"], ["399996", "33333"]);
    for (name, [size, count], op, root, bus_factor) in [
        ("reduce", whole, "sum", "1", 1.0),
        ("all_gather", blocks, "none", "-1", 2.0 / 3.0),
        ("reduce_scatter", blocks, "sum", "-1", 2.0 / 3.0),
        ("gather", blocks, "none", "1", 2.0 / 3.0),
        ("scatter", blocks, "none", "1", 2.0 / 3.0),
        ("all_to_all", blocks, "none", "-1", 2.0 / 3.0),
    ] {
        assert_all_right(&table(&mut bench(&format!("{name} --ranks 1 -b 0 -e 8"))), 5);

        let flags = format!("{name} --ranks 3 -r 1 -b 4 -e 400004 -i 200000 --json");
        let table = table(bench(&flags).arg(&path));
        assert_all_right(&table, 3);
        assert_eq!(rows(&table)[2][..5], [size, count, "float", op, root]);
        let report: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let [algbw, busbw] = ["algbw_gb_s", "busbw_gb_s"]
            .map(|key| report["rows"][2]["in_place"][key].as_f64().unwrap());
        assert!((busbw / algbw - bus_factor).abs() < 1e-9, "{name}");
    }
}

#[test]
fn the_other_reductions_take_every_type_and_operation() {
    for name in ["reduce", "reduce_scatter"] {
        let flags = format!("{name} --ranks 4 -r 3 -d all -o all -b 40K -e 40K");
        assert_all_right(&table(&mut bench(&flags)), 10 * 5);
    }
}

#[test]
fn sendrecv_has_no_form_in_place() {
    for ranks in 1..=3 {
        let table = table(&mut bench(&format!("sendrecv --ranks {ranks} -g 1 -t 1 -b 1M -e 1M")));
        assert_eq!(rows(&table)[0][..5], ["1048576", "262144", "float", "none", "-1"]);
        assert_eq!(rows(&table)[0][8..], ["0", "N/A", "N/A", "N/A", "N/A"]);
        assert!(table.contains("# Out of bounds values : 0 OK"), "{table}");
    }
}

#[test]
fn sizes_step_round_down_and_cycle() {
    let table = table(&mut bench("--ranks 2 -b 0 -e 25 -i 10 -N 2 -c 0"));
    assert_eq!(column(&table, 0), ["0", "8", "20", "0", "8", "20"]);
    assert_eq!(column(&table, 8), ["N/A"; 6]);
}

#[test]
fn without_ranks_it_is_one_rank_of_a_job() {
    let launch = ["run", "--ranks", "2", "--", RINGWAY, "bench", "-e", "16"];
    let prefixed = table(Command::new(RINGWAY).args(launch));
    assert!(prefixed.contains("[0] # nRanks 2 "), "{prefixed}");
    assert_all_right(&prefixed.replace("[0] ", ""), 2);

    assert!(table(bench("-e 16").env_clear()).contains("# nRanks 1 "));
}

#[test]
fn json_replaces_the_file_and_follows_the_formulae() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.json");
    fs::write(&path, "old").unwrap();
    table(bench("--ranks 4 -b 4K -e 8K -d double -o max --json").arg(&path));
    assert_eq!(files_in(folder.path()), 1);

    let report: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!([&report["version"], &report["wrong"]], [1, 0]);
    assert_eq!(report["collective"], "all_reduce");
    assert_eq!(report["sizes"], json!({"min": 4096, "max": 8192, "factor": 2}));
    assert!(report["ranks"][3]["pid"].is_u64() && report["ranks"][3]["host"].is_string());
    let row = &report["rows"][1];
    let case = ["bytes", "count", "type", "op", "root"].map(|key| &row[key]);
    assert_eq!(json!(case), json!([8192, 1024, "double", "max", null]));
    for place in ["out_of_place", "in_place"] {
        let [time, algbw, busbw] =
            ["time_us", "algbw_gb_s", "busbw_gb_s"].map(|key| row[place][key].as_f64().unwrap());
        assert!((algbw * time * 1e3 - 8192.0).abs() < 1e-6);
        assert!((busbw / algbw - 1.5).abs() < 1e-9);
    }
}

#[test]
fn a_bad_json_path_fails_before_the_run() {
    let folder = tempfile::tempdir().unwrap();
    for path in ["missing/out.json", "missing/", "."] {
        for flags in ["--ranks 2 --json", "--json"] {
            let output = bench(flags).arg(path).current_dir(&folder).output().unwrap();
            assert_failed(&output, 1, "cannot write");
            assert!(output.stdout.is_empty());
        }
    }
}

#[test]
fn a_killed_rank_fails_the_run_and_spares_the_json_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.json");
    fs::write(&path, "old").unwrap();
    let mut command = bench("--ranks 3 -e 8 -N 1000000000 --json");
    let mut child =
        command.arg(&path).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("#  Rank  1 Pid")).unwrap();
    let pid = line.split_whitespace().nth(4).unwrap().parse().unwrap();
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    lines.for_each(drop);

    // Which rank the launcher hears of first is up to the scheduler.
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(stderr.contains(&format!("rank 1 (pid {pid}) was killed by SIGKILL")), "{stderr}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(files_in(folder.path()), 1);
}

#[test]
fn a_closed_stdout_ends_an_endless_run() {
    for flags in ["--ranks 2 -e 8 -N 0", "-e 8 -N 0"] {
        let mut child = bench(flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout = None;
        assert_failed(&child.wait_with_output().unwrap(), 141, "");
    }
}

#[test]
fn a_size_beyond_memory_is_an_error() {
    for flags in ["--ranks 2 -b 1000000G", "-b 1000000G"] {
        assert_failed(&bench(flags).output().unwrap(), 1, "cannot allocate");
    }
    let limited = ["-c", "ulimit -v 1000000; exec $0 bench -b 1G", RINGWAY];
    assert_failed(&Command::new("sh").args(limited).output().unwrap(), 1, "cannot allocate");
}

#[test]
fn bad_flags_are_explained() {
    for (flags, words) in [
        ("all_shuffle", "all_reduce, broadcast"),
        ("--ranks 0", "from 1 to 1024"),
        ("-b 12X", "expected a size"),
        ("-b -8", "expected a size"),
        ("-e 99999999999999G", "that large"),
        ("-b 2K -e 1K", "larger than -e"),
        ("-f 1", "from 2 up"),
        ("-i 0", "at least 1"),
        ("-f 2 -i 8", "cannot be used with"),
        ("-n 0", "from 1 up"),
        ("-g 8", "only 1 is supported"),
        ("-t 0", "only 1 is supported"),
        ("-d quad", "bfloat16"),
        ("-o mean", "avg"),
        ("broadcast --ranks 2 -r 2", "ranks are 0 to 1"),
        ("-N 0 --json /dev/null", "-N 0"),
    ] {
        assert_failed(&bench(flags).output().unwrap(), 2, words);
    }
}

#[cfg(feature = "cuda")]
mod on_gpus {
    use super::*;

    /// On the mock driver, which has two GPUs.
    fn bench(flags: &str) -> Command {
        let mut command = super::bench(&format!("--device cuda {flags}"));
        command.env("LD_LIBRARY_PATH", ringway_cuda_mock::folder());
        command.env_remove("CUDA_VISIBLE_DEVICES");
        command
    }

    #[test]
    fn every_collective_and_type_is_exact() {
        let names = "broadcast reduce all_gather reduce_scatter gather scatter all_to_all";
        for name in names.split(' ') {
            assert_all_right(&table(&mut bench(&format!("{name} --ranks 3 -b 0 -e 1M -i 1M"))), 2);
        }
        assert_all_right(&table(&mut bench("--ranks 2 -d all -o avg -b 100K -e 100K")), 10);
        assert_eq!(column(&table(&mut bench("sendrecv --ranks 3 -b 1M -e 1M")), 8), ["0"]);
    }

    #[test]
    fn ranks_take_the_gpus_in_turn_and_sharing_is_pointed_out() {
        let apart = table(&mut bench("--ranks 2 -e 8"));
        assert!(apart.contains("device  1 [0000:11:00.0] Example GPU 1 GPU-d1d1"), "{apart}");
        assert!(!apart.contains("share"), "{apart}");

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.json");
        let shared = table(bench("--ranks 3 -e 8 --json").arg(&path));
        assert_eq!(shared.matches("share").count(), 1, "{shared}");
        assert!(shared.contains("# Note: ranks 0, 2 share one GPU"), "{shared}");
        let report: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        assert_eq!(report["device"], "cuda");
        assert_eq!([0, 1, 2].map(|rank| &report["ranks"][rank]["gpu"]["ordinal"]), [0, 1, 0]);
        assert_eq!(report["ranks"][1]["gpu"]["name"], "Example GPU 1");
    }

    #[test]
    fn having_no_gpu_is_a_clear_error() {
        let output = bench("--ranks 2").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        assert_failed(&output, 1, "--device cuda: rank 0 (");
        assert_failed(&output, 1, "no CUDA-capable device");
        // Whether this machine has a driver or not.
        let output =
            super::bench("--device cuda").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        assert_failed(&output, 1, "has no GPU: ");
    }

    #[test]
    fn buffers_that_the_gpu_cannot_hold_are_refused() {
        assert_failed(&bench("-b 17G").output().unwrap(), 1, "on GPU 0");
    }
}
