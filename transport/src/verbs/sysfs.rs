//! What sysfs says of RDMA devices, and libibverbs does not.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use ringway_base::text;

use super::route::End;

/// A device's folder.
pub(super) struct Folder(PathBuf);

/// libibverbs reads the same variable.
fn class(name: &str) -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from).join("class").join(name)
}

pub(super) fn has_devices() -> bool {
    fs::read_dir(class("infiniband")).is_ok_and(|mut devices| devices.next().is_some())
}

impl Folder {
    pub(super) fn of(device: &str) -> Self {
        Self(class("infiniband").join(device))
    }

    /// The device's address on the bus. Such addresses sort as text.
    pub(super) fn pci(&self) -> Option<String> {
        let target = fs::read_link(self.0.join("device")).ok()?;
        let name = target.file_name()?.to_str()?;
        name.contains(':').then(|| text::printable(name, 32))
    }

    /// Whether none of `cores` is on the device's NUMA node.
    pub(super) fn is_remote_from(&self, cores: &[u16]) -> bool {
        // `0-55,112-167`
        let holds_one = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
            Some(cores.iter().any(|core| range.contains(core)))
        };
        let list = self.read("device/local_cpulist").unwrap_or_default();
        list.split(',').all(|range| holds_one(range) == Some(false))
    }

    pub(super) fn mbps(&self, port: u8) -> Option<u32> {
        // `100 Gb/sec (4X EDR)`
        let gbps: f32 =
            self.read(&format!("ports/{port}/rate"))?.split(' ').next()?.parse().ok()?;
        Some((gbps * 1000.0) as u32)
    }

    /// Only NVIDIA's own build of the mlx5 driver has this setting.
    pub(super) fn traffic_class(&self, port: u8) -> Option<u8> {
        let rules = self.read(&format!("tc/{port}/traffic_class"))?;
        rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
    }

    pub(super) fn is_roce_v2(&self, port: u8, gid: u8) -> bool {
        self.read(&format!("ports/{port}/gid_attrs/types/{gid}")).as_deref() == Some("RoCE v2")
    }

    /// The network interface that a GID belongs to.
    pub(super) fn nic(&self, port: u8, gid: u8) -> Option<String> {
        self.read(&format!("ports/{port}/gid_attrs/ndevs/{gid}"))
    }

    fn read(&self, file: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join(file)).ok()?.trim().to_owned())
    }
}

/// The `carrier` file of the interface under a RoCE port. When the interface goes down, transfers can fail before
/// the port's state changes, but the carrier changes first.
pub(super) struct Carrier(PathBuf);

impl Carrier {
    pub(super) fn under(End { device, port, gid_index, .. }: &End) -> Option<Self> {
        let nic = Folder::of(device).nic(*port, *gid_index)?;
        Some(Self(class("net").join(nic).join("carrier"))).filter(|it| !it.is_lost())
    }

    /// Whether the carrier is off. Reading the file fails if the interface is down or gone.
    pub(super) fn is_lost(&self) -> bool {
        match fs::read(&self.0) {
            Ok(state) => state.starts_with(b"0"),
            Err(error) => matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound),
        }
    }
}
