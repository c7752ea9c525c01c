//! What the user has said about RDMA ports.

use std::net::IpAddr;

use ringway_base::{Fault, FaultKind, text};
use wildmatch::WildMatch;

use super::port::{Gid, Layer, Port};

const FORMS: &str =
    "a list of DEVICE[:PORT[:GID_INDEX]], by preference, such as mlx5_0:1,mlx5_*; ^ excludes";

/// Narrows and orders a host's ports and their GIDs.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The setting that the list came from.
    source: &'static str,
    wanted: Vec<Item>,
    excluded: Vec<Item>,
    /// Whether the list's order is a preference. NCCL's list is unordered.
    ordered: bool,
    gid_index: Option<u8>,
    pkey_index: Option<u16>,
    pub(super) tuning: Tuning,
}

/// The attributes of a queue pair that the user has set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tuning {
    /// A RoCE network is often lossless for one class only.
    pub(super) traffic_class: Option<u8>,
    pub(super) service_level: Option<u8>,
    /// A packet is sent again after 4.096 µs times two to this power, or never if it is 0.
    pub(super) ack_timeout: Option<u8>,
    pub(super) retries: Option<u8>,
}

#[derive(Clone, Debug)]
struct Item {
    device: WildMatch,
    port: Option<u8>,
    gid_index: Option<u8>,
}

impl Filter {
    /// Reads the builder's list if there is one, or else the environment's through `variable`. `RINGWAY_HCA`
    /// replaces both NCCL's list and its GID index.
    pub fn read(
        set: Option<&str>,
        variable: impl Fn(&str) -> Result<Option<String>, Fault>,
    ) -> Result<Self, Fault> {
        let ours = match set {
            Some(list) => Some(("the builder's value for RINGWAY_HCA", list.into())),
            None => variable("RINGWAY_HCA")?.map(|list| ("RINGWAY_HCA", list)),
        };
        // NCCL ignores values that it cannot parse, and a job that NCCL accepts should start here too.
        let nccl = |name| variable(name).ok().flatten();
        let number = |name| nccl(name).and_then(|text| c_number(&text));
        let byte = |name| number(name).and_then(|number| u8::try_from(number).ok());
        let tuning = Tuning {
            traffic_class: byte("NCCL_IB_TC"),
            service_level: byte("NCCL_IB_SL").filter(|&level| level < 16),
            ack_timeout: byte("NCCL_IB_TIMEOUT").map(|power| if power < 32 { power } else { 0 }),
            retries: byte("NCCL_IB_RETRY_CNT").map(|retries| retries.min(7)),
        };
        let pkey_index = number("NCCL_IB_PKEY");
        if let Some((source, list)) = ours {
            let Some(filter) = Self::parse(source, &list, false) else {
                let text = format!("{source}=\"{}\" is not valid", text::printable(&list, 200));
                return Err(Fault::new(FaultKind::Config, text).note(format!("it accepts {FORMS}")));
            };
            return Ok(Self { pkey_index, tuning, ..filter });
        }
        let filter = nccl("NCCL_IB_HCA").and_then(|list| Self::parse("NCCL_IB_HCA", &list, true));
        let gid_index = byte("NCCL_IB_GID_INDEX");
        Ok(Self { gid_index, pkey_index, tuning, ..filter.unwrap_or_default() })
    }

    /// Whether the user has named ports for ringway itself.
    pub fn is_explicit(&self) -> bool {
        self.ordered && !self.wanted.is_empty()
    }

    /// Whether NCCL's settings leave out any port or address.
    pub fn is_narrowed_by_nccl(&self) -> bool {
        (!self.ordered && !self.wanted.is_empty())
            || self.gid_index.is_some()
            || self.pkey_index.is_some()
    }

    /// Whether any port of a device may be used, as far as its name tells.
    pub(super) fn admits(&self, device: &str) -> bool {
        let names = |item: &Item| item.device.matches(device);
        let is_whole = |item: &Item| item.port.is_none() && item.gid_index.is_none();
        (self.wanted.is_empty() || self.wanted.iter().any(names))
            && !self.excluded.iter().any(|item| names(item) && is_whole(item))
    }

    /// In NCCL's lists a name is a prefix unless the list starts with `=`.
    fn parse(source: &'static str, list: &str, nccl: bool) -> Option<Self> {
        let list = list.trim();
        let negated = list.starts_with('^') && (nccl || list.matches('^').count() == 1);
        let list = if negated { &list[1..] } else { list };
        let (list, exact) = list.strip_prefix('=').map_or((list, !nccl), |rest| (rest, true));
        let mut filter = Self { source, ordered: !nccl, ..Self::default() };
        for word in text::list_items(list) {
            let (word, excludes) =
                word.strip_prefix('^').map_or((word, negated), |rest| (rest, true));
            let mut fields = word.split(':');
            let device =
                fields.next().filter(|name| !name.is_empty() && !name.contains(['^', '=']))?;
            let mut number = || fields.next().map(str::parse::<u8>).transpose().ok();
            // In NCCL's list, the field after the port is not a GID index.
            let (port, gid_index) = (number()?, if nccl { None } else { number()? });
            if port == Some(0) || (!nccl && fields.next().is_some()) {
                return None;
            }
            let device = WildMatch::new(&format!("{device}{}", if exact { "" } else { "*" }));
            let items = if excludes { &mut filter.excluded } else { &mut filter.wanted };
            items.push(Item { device, port, gid_index });
        }
        (filter.wanted.len() + filter.excluded.len() > 0).then_some(filter)
    }

    /// Marks the port and its GIDs as unused where the settings exclude them. `admitted` has the interfaces and
    /// addresses that `RINGWAY_IFNAME` allows, if it is set.
    pub(super) fn apply(&self, port: &mut Port, admitted: Option<&[(String, IpAddr)]>) {
        let names = |item: &&Item| {
            item.device.matches(&port.device)
                && item.port.is_none_or(|number| number == port.number)
        };
        let excluded: Vec<_> =
            self.excluded.iter().filter(names).map(|item| item.gid_index).collect();
        let wanted: Vec<_> = self.wanted.iter().filter(names).map(|item| item.gid_index).collect();
        let position = self.wanted.iter().position(|item| names(&item));
        port.preference =
            position.filter(|_| self.ordered).unwrap_or(0).try_into().unwrap_or(u8::MAX);
        if excluded.contains(&None) {
            port.skip(format_args!("excluded by {}", self.source));
        } else if wanted.is_empty() && !self.wanted.is_empty() {
            port.skip(format_args!("not named by {}", self.source));
        }
        if port.gids.is_empty() {
            port.skip("it has no GID");
        }
        if port.layer != Layer::Ethernet {
            if port.partitions.is_empty() {
                port.skip("it has no partition key");
            } else if let Some(index) = self.pkey_index {
                port.partitions.retain(|partition| partition.index == index);
                if port.partitions.is_empty() {
                    port.skip(format_args!(
                        "NCCL_IB_PKEY is an index, and it has no key at {index}"
                    ));
                }
            }
        }
        let mut narrow = |source: &str, roce_only: bool, allows: &dyn Fn(&Gid) -> bool| {
            if port.layer == Layer::Ethernet || !roce_only {
                port.gids.iter_mut().for_each(|gid| gid.allowed &= allows(gid));
            }
            if !port.gids.iter().any(|gid| gid.allowed) {
                port.skip(format_args!("{source} allows none of its GIDs"));
            }
        };
        narrow(self.source, false, &|gid| {
            let named =
                wanted.is_empty() || wanted.contains(&None) || wanted.contains(&Some(gid.index));
            named && !excluded.contains(&Some(gid.index))
        });
        narrow("NCCL_IB_GID_INDEX", true, &|gid| {
            self.gid_index.is_none_or(|only| only == gid.index)
        });
        narrow("RINGWAY_IFNAME", true, &|gid| {
            let is = |(nic, ip): &(String, _)| gid.nic.as_ref() == Some(nic) && gid.ip() == *ip;
            admitted.is_none_or(|admitted| admitted.iter().any(is))
        });
    }
}

/// Reads a number as NCCL does with `strtoll`: in hexadecimal after `0x`, in octal after `0`, and up to the first
/// character that is no digit.
fn c_number(text: &str) -> Option<u16> {
    let text = text.strip_prefix('+').unwrap_or(text).to_ascii_lowercase();
    let (digits, radix) = match text.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (&*text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u16::from_str_radix(digits.split(|c: char| !c.is_digit(radix)).next()?, radix).ok()
}
