//! Which driver a test's ranks get.

use std::io::{self, Write};
use std::{env, thread};

use crate::common::job::Job;

const CHOICE: &str = "TEST_CUDA";

pub fn is_real() -> bool {
    match env::var(CHOICE).as_deref() {
        Ok("real") => true,
        Ok("mock") | Err(_) => false,
        Ok(other) => panic!("{CHOICE} is {other:?}, not \"real\" or \"mock\""),
    }
}

/// A job on the driver that was chosen.
pub fn job(size: usize) -> Job {
    if !is_real() {
        return Job::new(size).env("LD_LIBRARY_PATH", ringway_cuda_mock::folder().display());
    }
    let inherited = |name: &str| name.starts_with("CUDA_") || name == "LD_LIBRARY_PATH";
    let variables = env::vars().filter(|(name, _)| inherited(name));
    variables.fold(Job::new(size).env(CHOICE, "real"), |job, (name, value)| job.env(&name, value))
}

/// A job for a test that only the mock driver can serve.
pub fn mock_job(size: usize) -> Option<Job> {
    if is_real() {
        skip("it needs the mock driver");
        return None;
    }
    Some(job(size))
}

pub fn skip(why: &str) {
    // `eprintln` would be captured, and the test would pass in silence.
    let _ = writeln!(io::stderr(), "SKIPPED {}: {why}", thread::current().name().unwrap());
}
