//! A handle: all that another process needs to connect to an endpoint, as one word of text.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bincode::{Decode, Encode};
use ringway_base::{Fault, FaultKind, codec, digest};
use ringway_control::key::Key;

use crate::location::Location;

const PREFIX: &str = "ringway-";
/// No handle with all its addresses is longer.
const MAX_TEXT_BYTES: usize = 512;

/// An endpoint's identity, its addresses and its secret.
#[derive(Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Handle {
    /// Where the endpoint listens.
    pub location: Location,
    /// What a dialler must prove there.
    pub secret: [u8; 16],
    /// Tells apart the endpoints of one process that share a port.
    pub serial: u32,
}

impl Handle {
    /// Reads the text of a handle, which may have white space or quotes around it. An error never quotes the text.
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c));
        let refusal = |why| Fault::new(FaultKind::Argument, format!("this is not a handle: {why}"));
        let Some(rest) = text.strip_prefix(PREFIX) else {
            return Err(refusal(format!("it does not begin with \"{PREFIX}\"")));
        };
        let decode = || {
            let bytes = URL_SAFE_NO_PAD.decode(rest).ok()?;
            let (body, check) = bytes.split_last_chunk()?;
            let handle: Self = codec::decode(body).ok().filter(|_| *check == checksum(body))?;
            handle.location.is_within_limits().then_some(handle)
        };
        let handle = (rest.len() <= MAX_TEXT_BYTES).then(decode).flatten();
        handle.ok_or_else(|| refusal("it has been cut short or changed".into()))
    }

    /// The text, which holds the secret.
    pub fn to_text(&self) -> String {
        let mut bytes = codec::encode(self);
        bytes.extend(checksum(&bytes));
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    /// What stays the same if the endpoint's addresses change.
    pub fn identity(&self) -> ([u8; 16], u32) {
        (self.secret, self.serial)
    }

    /// The key of its port.
    pub fn key(&self) -> Key {
        Key::of_secret(&self.secret)
    }

    /// The key with which `members` start their group of `epoch`. Only a process that holds all the handles knows it.
    pub(crate) fn key_of(epoch: u64, members: &[Self]) -> Key {
        let identities = Vec::from_iter(members.iter().map(Self::identity));
        Key::of_secret(&codec::encode(&(epoch, identities)))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.location)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 3] {
    let [a, b, c, ..] = digest(bytes).to_le_bytes();
    [a, b, c]
}

#[cfg(test)]
mod tests {
    use ringway_transport::interface::Endpoint;

    use super::*;

    #[test]
    fn a_handle_comes_back_as_pasted_and_no_damaged_one_passes() {
        let endpoints = [Endpoint::new("eth0", [10, 0, 0, 7].into(), 8)];
        let location = Location::here(40_002, &endpoints, &[]);
        let handle = Handle { location, secret: [7; 16], serial: 0 };
        let text = handle.to_text();
        assert!(text.len() <= 60, "{text}");
        assert_eq!(Handle::parse(&format!("\u{feff} \"{text}\"\r\n")), Ok(handle));
        for at in 0..text.len() {
            let changed = if &text[at..=at] == "A" { "g" } else { "A" };
            for damaged in [&text[..at], &[&text[..at], changed, &text[at + 1..]].concat()] {
                let fault = Handle::parse(damaged).unwrap_err();
                assert!(fault.text.starts_with("this is not a handle: it "), "{fault}");
            }
        }
    }
}
