//! Which library is taken for the driver.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::common::assert_mentions;

/// What the command prints, when `libcuda.so` and `libcuda.so.1` are these files.
fn run(arguments: &str, files: [&Path; 2]) -> String {
    let folder = tempfile::tempdir().unwrap();
    for (file, name) in files.into_iter().zip(["libcuda.so", "libcuda.so.1"]) {
        symlink(file, folder.path().join(name)).unwrap();
    }
    // tests/gpu.sh has the command beside the tests.
    let beside = std::env::current_exe().unwrap().with_file_name("ringway");
    let mut command = Command::new(if beside.exists() {
        &beside
    } else {
        Path::new(env!("CARGO_BIN_EXE_ringway"))
    });
    let output =
        command.args(arguments.split(' ')).env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The mock driver, and a library that has none of its functions.
fn libraries() -> [std::path::PathBuf; 2] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let other = maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap();
    [ringway_cuda_mock::folder().join("libcuda.so.1"), other.into()]
}

#[test]
fn the_toolkits_stub_on_the_library_path_is_passed_over() {
    let [driver, stub] = libraries();
    assert_mentions(run("interfaces", [&stub, &driver]), &["Example GPU 0"]);
    let table = run("bench --ranks 2 --device cuda -b 1K -e 1K -n 1 -w 0", [&stub, &driver]);
    assert_mentions(table, &["values : 0 OK"]);
}

#[test]
fn a_driver_that_lacks_a_function_is_an_error_that_names_it() {
    let [_, old] = libraries();
    assert_mentions(
        run("interfaces", [&old, &old]),
        &["no GPU: the libcuda.so.1 on", "lacks cuInit"],
    );
}
