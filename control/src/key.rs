//! Secrets that processes prove to each other, and the secrets that follow from them.

use std::sync::Arc;
use std::{fmt, io};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ringway_base::codec::invalid;
use ringway_base::os;

/// What [`Key::digest`] gives.
pub type Digest = [u8; 32];

/// A secret that both ends of a connection must know.
#[derive(Clone)]
pub struct Key {
    mac: Arc<hmac::Key>,
    /// Equal for equal keys.
    fingerprint: Digest,
    is_secret: bool,
}

impl Key {
    /// The key for a token, or for a start-up without one.
    pub fn new(token: Option<&str>) -> Self {
        Self::of_secret(token.unwrap_or_default().as_bytes())
    }

    /// The key for these bytes.
    pub fn of_secret(secret: &[u8]) -> Self {
        let mac = Arc::new(hmac::Key::new(hmac::HMAC_SHA256, secret));
        let key = Self { mac, fingerprint: Digest::default(), is_secret: !secret.is_empty() };
        Self { fingerprint: key.digest(&[]), ..key }
    }

    /// Whether it is any key but that of a start-up without a token, which everybody knows.
    pub fn is_secret(&self) -> bool {
        self.is_secret
    }

    /// A digest of `parts` that only holders of the key can make.
    pub fn digest(&self, parts: &[&[u8]]) -> Digest {
        let tag = hmac::sign(&self.mac, &join(parts));
        std::array::from_fn(|index| tag.as_ref()[index])
    }

    /// Whether `digest` is that of `parts`. The time that this takes says nothing of the right one.
    pub fn has_made(&self, parts: &[&[u8]], digest: &Digest) -> bool {
        hmac::verify(&self.mac, &join(parts), digest).is_ok()
    }

    /// Another key, which takes both this one and `parts` to make. It gives neither away.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        Self::of_secret(&self.digest(parts))
    }

    /// Encrypts `message` for the holders of this key.
    pub fn seal(&self, mut message: Vec<u8>) -> io::Result<Vec<u8>> {
        let nonce: [u8; NONCE_LEN] = os::random()?;
        let sealed = self.cipher().seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut message,
        );
        sealed.map_err(|_| invalid("a message too long to encrypt"))?;
        Ok([&nonce[..], &message].concat())
    }

    /// The message that a holder of this key has [sealed](Self::seal), unless it has been changed.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk()?;
        let (nonce, mut message) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
        self.cipher()
            .open_in_place(nonce, Aad::empty(), &mut message)
            .ok()
            .map(|plain| plain.to_vec())
    }

    fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.digest(&[b"cipher"]));
        LessSafeKey::new(key.expect("a digest has the length of the cipher's key"))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Each part follows its length, so that no two lists give the same bytes.
fn join(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend_from_slice(part);
    }
    bytes
}

#[test]
fn a_sealed_message_opens_only_unchanged_and_with_its_key() {
    let (key, message) = (Key::new(Some("one")), b"a member's handle".to_vec());
    let sealed = key.seal(message.clone()).unwrap();
    assert!(!sealed.windows(6).any(|seen| seen == b"handle"));
    assert_eq!(key.open(&sealed), Some(message));
    assert_eq!(Key::new(Some("other")).open(&sealed), None);
    for at in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        assert_eq!((key.open(&changed), key.open(&sealed[..at])), (None, None));
    }
}
