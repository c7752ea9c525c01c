//! A header as it lies on the wire.
//!
//! Its second cache line holds the fields, and the high bits of fields, that are zero in most small frames. A header
//! in which they are all zero is sent without that line. Either length keeps a payload aligned for the kernels.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::frame::{GroupId, Header, Kind, Position};

/// The length of a short header.
pub const SHORT_HEADER_BYTES: usize = offset_of!(WireHeader, tail);
/// The length of a long one.
pub const LONG_HEADER_BYTES: usize = size_of::<WireHeader>();

const _: () = assert!(
    SHORT_HEADER_BYTES == 64 && LONG_HEADER_BYTES == 128,
    "a payload must begin on a cache line"
);

/// The bytes of a header, of which only the first [`header_bytes`](Self::header_bytes) are sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct WireHeader {
    /// As [`Header::len`].
    pub len: u32,
    kind: u8,
    is_long: u8,
    pub(super) streaming: u8,
    /// As [`Header::wants_ack`].
    pub wants_ack: u8,
    /// As [`Header::acknowledged`].
    pub acknowledged: u64,
    family: u64,
    signature: [u64; 2],
    credit: u32,
    /// The low halves of the call, the window, the grant's call and the signature's third word.
    low: [u32; 4],
    serial: u16,
    ordinal: u16,
    tail: Tail,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
struct Tail {
    high: [u32; 4],
    serial: u64,
    ordinal: u64,
    offset: u64,
    grant_window: u64,
    signature: u64,
    unused: u64,
}

impl WireHeader {
    /// The short form of `header` if it has one, and else the long form.
    #[inline]
    pub fn new(header: &Header) -> Self {
        let Header {
            len,
            kind,
            streaming,
            wants_ack,
            acknowledged,
            group,
            position,
            ordinal,
            credit,
            offset,
            grant,
            signature,
        } = *header;
        let split = [position.call, position.window, grant.call, signature[2]];
        let tail = Tail {
            high: split.map(|word| (word >> 32) as u32),
            serial: group.serial >> 16,
            ordinal: (ordinal >> 16).into(),
            offset,
            grant_window: grant.window,
            signature: signature[3],
            unused: 0,
        };
        let high = split.iter().fold(0, |all, word| all | word >> 32);
        let is_long = high | tail.serial | tail.ordinal | offset | grant.window | signature[3] != 0;
        Self {
            len,
            kind,
            is_long: is_long.into(),
            streaming,
            wants_ack,
            acknowledged,
            family: group.family,
            signature: [signature[0], signature[1]],
            credit,
            low: split.map(|word| word as u32),
            serial: group.serial as u16,
            ordinal: ordinal as u16,
            tail,
        }
    }

    /// The header at the start of `bytes`, unless they end within it.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let mut header = Self::zeroed();
        let len = bytes.len().min(LONG_HEADER_BYTES);
        bytemuck::bytes_of_mut(&mut header)[..len].copy_from_slice(&bytes[..len]);
        (len >= header.header_bytes()).then_some(header)
    }

    /// The header that it stands for.
    #[inline]
    pub fn decode(&self) -> Header {
        let Self {
            len, kind, streaming, wants_ack, acknowledged, family, signature, credit, ..
        } = *self;
        let tail = if self.is_long == 0 { Tail::default() } else { self.tail };
        let [call, window, granted, count] = std::array::from_fn(|index| {
            u64::from(tail.high[index]) << 32 | u64::from(self.low[index])
        });
        Header {
            len,
            kind,
            streaming,
            wants_ack,
            acknowledged,
            group: GroupId { family, serial: tail.serial << 16 | u64::from(self.serial) },
            position: Position { call, window },
            ordinal: (tail.ordinal as u32) << 16 | u32::from(self.ordinal),
            credit,
            offset: tail.offset,
            grant: Position { call: granted, window: tail.grant_window },
            signature: [signature[0], signature[1], count, tail.signature],
        }
    }

    /// Its length, which its first [`SHORT_HEADER_BYTES`] tell.
    #[inline]
    pub fn header_bytes(&self) -> usize {
        if self.is_long == 0 { SHORT_HEADER_BYTES } else { LONG_HEADER_BYTES }
    }

    /// The length of its frame.
    #[inline]
    pub fn frame_bytes(&self) -> usize {
        self.header_bytes() + self.len as usize
    }

    /// The bytes that are sent.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::bytes_of(self)[..self.header_bytes()]
    }

    #[inline]
    pub(super) fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_every_field_survives_and_only_high_ones_make_a_header_long() {
        type Setter = fn(&mut Header, u64);
        let fields: [(Setter, u32, u32); 13] = [
            (|header, bit| header.group.family = bit, 64, 64),
            (|header, bit| header.group.serial = bit, 64, 16),
            (|header, bit| header.position.call = bit, 64, 32),
            (|header, bit| header.position.window = bit, 64, 32),
            (|header, bit| header.grant.call = bit, 64, 32),
            (|header, bit| header.grant.window = bit, 64, 0),
            (|header, bit| header.ordinal = bit as u32, 32, 16),
            (|header, bit| header.credit = bit as u32, 32, 32),
            (|header, bit| header.offset = bit, 64, 0),
            (|header, bit| header.signature[0] = bit, 64, 64),
            (|header, bit| header.signature[1] = bit, 64, 64),
            (|header, bit| header.signature[2] = bit, 64, 32),
            (|header, bit| header.signature[3] = bit, 64, 0),
        ];
        for (set, bits, short_bits) in fields {
            for bit in 0..bits {
                let mut header = Header::new(Kind::Eager);
                set(&mut header, 1 << bit);
                let sent = WireHeader::new(&header).as_bytes().to_vec();
                assert_eq!(sent.len(), if bit < short_bits { 64 } else { 128 }, "{header:?}");
                let with_payload = [&sent[..], &[0xff; 64]].concat();
                assert_eq!(WireHeader::read(&with_payload).unwrap().decode(), header);
                assert!(WireHeader::read(&sent[..sent.len() - 1]).is_none());
            }
        }
    }
}
