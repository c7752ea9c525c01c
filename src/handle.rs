//! An endpoint's handle.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// All that another process needs to connect to an [`Endpoint`](crate::Endpoint): its addresses and a secret.
///
/// It prints as one word of about 60 ASCII characters, and [`parse`](str::parse) reads that back. Whoever holds the word
/// can connect, so pass it as you would a password. `Debug` and errors leave the secret out. A handle is good for as
/// long as its endpoint is open, in any number of groups.
///
/// ```
/// let endpoint = ringway::Endpoint::open()?;
/// let text = endpoint.handle().to_string();
/// assert_eq!(text.parse::<ringway::Handle>()?, endpoint.handle());
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(crate) inner: ringway_bootstrap::Handle,
    text: String,
}

impl Handle {
    pub(crate) fn new(inner: ringway_bootstrap::Handle) -> Self {
        Self { text: inner.to_text(), inner }
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = ringway_bootstrap::Handle::parse(text);
        parsed.map(Self::new).map_err(|fault| Error::new("reading a handle", fault))
    }
}

impl AsRef<str> for Handle {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
