//! The kernel's counters for the interfaces of this rank's endpoints, in the order of the endpoints.

use ringway_control::dial::Dialler;

/// How many packets the interface of each of this rank's endpoints has received.
pub(super) fn received_packets(dialler: &Dialler) -> Vec<Option<u64>> {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap_or_default();
    let count = |nic: &str| {
        let row =
            table.lines().find_map(|row| row.trim_start().strip_prefix(nic)?.strip_prefix(':'))?;
        row.split_whitespace().nth(1)?.parse().ok()
    };
    dialler.endpoints().iter().map(|end| count(end.device()?)).collect()
}

/// How often the interface of each endpoint has lost its carrier. A carrier that has only just come does not count.
pub(super) fn carrier_losses(dialler: &Dialler) -> Vec<Option<u64>> {
    let count = |nic| {
        std::fs::read_to_string(format!("/sys/class/net/{nic}/carrier_down_count"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    dialler.endpoints().iter().map(|end| count(end.device()?)).collect()
}
