//! A model's parameters, in the order that all ranks share.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::text::printable;
use crate::{Error, ErrorKind, Parameter, Result, Tensors};

/// A parameter, and the way to its tensor.
pub(crate) struct Entry {
    pub parameter: Parameter,
    pub bytes: usize,
    /// Its place in the framework's list, which may differ between ranks.
    pub index: usize,
}

/// The parameters of `tensors`, by name.
pub(crate) fn entries(tensors: &mut dyn Tensors) -> Result<Vec<Entry>> {
    let parameters = tensors.describe().map_err(|cause| {
        Error::new(ErrorKind::Framework, format!("cannot list the parameters: {cause}"), Vec::new())
    })?;
    let mut entries = Vec::with_capacity(parameters.len());
    for (index, parameter) in parameters.into_iter().enumerate() {
        let bytes =
            parameter.bytes().ok_or_else(|| cannot("list", &parameter, "it is too large"))?;
        entries.push(Entry { parameter, bytes, index });
    }
    entries.sort_by(|a, b| a.parameter.name.cmp(&b.parameter.name));
    match entries.windows(2).find(|pair| pair[0].parameter.name == pair[1].parameter.name) {
        Some(pair) => Err(cannot("list", &pair[0].parameter, "two parameters have this name")),
        None => Ok(entries),
    }
}

/// A line for each entry, with a tab between its name and its form. Both are escaped.
pub(crate) fn encode(entries: &[Entry]) -> Vec<u8> {
    let line = |Entry { parameter, .. }: &Entry| {
        format!("{}\t{}\n", parameter.name.escape_debug(), parameter.form().escape_debug())
    };
    entries.iter().map(line).collect::<String>().into_bytes()
}

/// The form of each name. Any bytes will do, since they may be a peer's.
pub(crate) fn decode(encoded: &[u8]) -> BTreeMap<&[u8], &[u8]> {
    let lines = encoded.split(|&byte| byte == b'\n');
    let fields = lines.map(|line| line.splitn(2, |&byte| byte == b'\t'));
    fields.filter_map(|mut fields| fields.next().zip(fields.next())).collect()
}

impl Entry {
    pub fn read(&self, tensors: &mut dyn Tensors, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        tensors.read(self.index, bytes).map_err(|cause| cannot("read", &self.parameter, cause))
    }

    pub fn write(&self, tensors: &mut dyn Tensors, bytes: &[u8]) -> Result<()> {
        tensors.write(self.index, bytes).map_err(|cause| cannot("write", &self.parameter, cause))
    }
}

fn cannot(verb: &str, parameter: &Parameter, cause: impl Display) -> Error {
    let name = printable(parameter.name.as_bytes());
    let text = format!("cannot {verb} `{name}`: {cause}");
    Error::new(ErrorKind::Framework, text, Vec::new()).about(name)
}
