//! A long path between two switches. Many kernels lack netem, so a Python program holds the frames back.

use std::io::Read;
use std::process::{Child, Stdio};
use std::time::Duration;

use super::{Host, Lab, skip};
use crate::common::job;

const HOST: &str = "delay-line";

/// The program that joins the switches. It ends when it is dropped, or when this process does.
pub struct DelayLine(Option<Child>);

impl DelayLine {
    /// The host that the program runs on. It belongs in the cluster's description.
    pub fn between(one_switch: &str, other_switch: &str) -> Host {
        let host = Host::new(HOST).nic("eth0", one_switch, "").nic("eth1", other_switch, "");
        host.ipv4_only()
    }

    /// Joins the switches. Without Python it says so and gives none, or fails if `CI` is set.
    pub fn start(lab: &Lab, round_trip: Duration) -> Option<Self> {
        if job::in_a_rank() {
            return Some(Self(None));
        }
        if lab.shell(HOST, "command -v python3 || true").is_empty() {
            skip("a delay line takes python3");
            return None;
        }
        let mut python = lab.command(HOST, "python3");
        python.args(["-c", include_str!("delay_line.py")]);
        python.arg((round_trip / 2).as_secs_f64().to_string());
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = child.stdout.take().unwrap();
        let line = Self(Some(child));
        output.read_exact(&mut [0]).expect("the delay line starts");
        Some(line)
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
