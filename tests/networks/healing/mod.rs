//! Links that heal: while a chain of working paths joins the ranks, or returns in time, no call fails.

mod deaths;
mod false_alarms;
mod outages;
mod rails;
mod relays;
pub mod report;
mod resets;
pub mod stream;

use std::time::Duration;

use crate::checks::on_lan;
use crate::lab::Host;

/// Shaped interfaces keep the ranks inside their calls, and mostly idle.
const RATE_MBPS: u32 = 100;
/// For tests that go on until a living rank would have been declared dead by mistake.
const SHORT_DEAD_AFTER: &str = "3s";
/// Long enough for that mistake to show.
const BEYOND_DEAD_AFTER: Duration = Duration::from_secs(5);

fn on_one_rail(host: Host, n: usize) -> Host {
    on_lan(host, n).rate(RATE_MBPS)
}

fn on_two_rails(host: Host, n: usize) -> Host {
    on_one_rail(host, n).nic("eth1", "second", format!("10.1.0.{n}/24")).rate(RATE_MBPS)
}
