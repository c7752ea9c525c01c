//! The environment, copied once so that nothing later depends on who changes it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use ringway_base::{Fault, FaultKind, text};

use crate::nccl_conf;

const PREFIX: &str = "RINGWAY_";
const MAX_SHOWN_BYTES: usize = 200;

/// A snapshot of the environment, read as people type it: spaces, quotes and a trailing comma or
/// carriage return are dropped, and an empty value counts as unset.
#[derive(Clone, Default)]
pub struct Variables {
    values: BTreeMap<String, OsString>,
    /// The file of each value that is not from the environment.
    files: BTreeMap<String, PathBuf>,
    /// A file of settings that has not answered.
    unread: Option<PathBuf>,
}

impl Variables {
    /// This process's environment as it is now, and the settings in NCCL's files that it does not override.
    pub fn from_process() -> Self {
        let named = |(name, value): (OsString, _)| (name.to_string_lossy().into_owned(), value);
        Self { values: std::env::vars_os().map(named).collect(), ..Self::default() }
            .with_nccl_files()
    }

    /// An environment of just these names and values.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let values = pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { values, ..Self::default() }
    }

    /// The same, with these values in place of any that it has.
    pub fn with(mut self, pairs: &[(String, String)]) -> Self {
        self.values.extend(pairs.iter().map(|(name, value)| (name.clone(), value.into())));
        self
    }

    /// The names whose values come from NCCL's files, each with its file.
    pub fn files(&self) -> &BTreeMap<String, PathBuf> {
        &self.files
    }

    /// The value of `name`. One that is not UTF-8 is an error, which does not show it: it may be
    /// a secret.
    pub fn text(&self, name: &str) -> Result<Option<String>, Fault> {
        let Some(value) = self.values.get(name) else { return Ok(None) };
        let value = value.to_str().map(tidy).ok_or_else(|| {
            Fault::new(FaultKind::Config, format!("{name} is not valid UTF-8"))
                .note("set it to plain text, or unset it")
        })?;
        Ok((!value.is_empty()).then(|| value.into()))
    }

    /// The user's home folder, if it is given as an absolute path.
    pub fn home(&self) -> Option<PathBuf> {
        self.values.get("HOME").map(PathBuf::from).filter(|folder| folder.is_absolute())
    }

    /// The value of `name` as `parse` reads it. If `parse` refuses, the error shows the value and
    /// says what the variable `accepts`.
    pub fn parse<T>(
        &self,
        name: &str,
        accepts: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let Some(value) = self.text(name)? else { return Ok(None) };
        parse(&value).map(Some).ok_or_else(|| {
            let shown = text::printable(&value, MAX_SHOWN_BYTES);
            Fault::new(FaultKind::Config, format!("{name}=\"{shown}\" is not valid"))
                .note(format_args!("it accepts {accepts}"))
        })
    }

    /// One warning for each `RINGWAY_*` variable that is set and not in `known`, with the nearest
    /// name that is. A file of settings that hangs gets one too.
    pub fn unknown(&self, known: &[&str]) -> Vec<String> {
        let warning = |name: &String| {
            let upper = name.to_ascii_uppercase();
            if !upper.starts_with(PREFIX) || known.contains(&name.as_str()) {
                return None;
            }
            let nearest = known.iter().min_by_key(|k| strsim::damerau_levenshtein(&upper, k));
            let hint = nearest.map(|k| format!("; the nearest is {k}")).unwrap_or_default();
            let name = text::printable(name, MAX_SHOWN_BYTES);
            Some(format!("{name} is not a setting, and is ignored{hint}"))
        };
        let unread = self
            .unread
            .iter()
            .map(|file| format!("{file:?} does not answer, so any settings in it are ignored"));
        self.values
            .keys()
            .filter(|name| self.text(name) != Ok(None))
            .filter_map(warning)
            .chain(unread)
            .collect()
    }

    fn with_nccl_files(mut self) -> Self {
        let named = self.text("NCCL_CONF_FILE").ok().flatten().map(PathBuf::from);
        let own = named.or(self.home().map(|home| home.join(".nccl.conf")));
        let settings = own.as_deref().and_then(nccl_conf::read_in_time);
        self.unread = own.clone().filter(|_| settings.is_none());
        // The user's file overrides the system's.
        let system = (
            PathBuf::from(nccl_conf::SYSTEM_FILE),
            nccl_conf::read(nccl_conf::SYSTEM_FILE.as_ref()),
        );
        for (file, settings) in own.zip(settings).into_iter().chain([system]) {
            for (name, value) in settings {
                if let Entry::Vacant(entry) = self.values.entry(name.clone()) {
                    entry.insert(value.into());
                    self.files.insert(name, file.clone());
                }
            }
        }
        self
    }
}

/// Shows no value: an environment holds secrets.
impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Variables(..)")
    }
}

fn tidy(mut value: &str) -> &str {
    loop {
        value = value.trim_start().trim_end_matches(|c: char| c.is_whitespace() || c == ',');
        match ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote)) {
            Some(inner) => value = inner,
            None => return value,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn nccls_files_supply_what_the_environment_lacks_however_they_were_saved() {
        let home = tempfile::tempdir().unwrap();
        let lines = "\u{feff}NCCL_IB_TC=106 # lossless\r\n#NCCL_IB_SL=1\r\nexport NCCL_IB_HCA = \"=mlx5_0,mlx5_3\"\r\n\
            NCCL_IB_TC=5\r\nNCCL_IB_PKEY=1\r\nRANK=3";
        std::fs::write(home.path().join(".nccl.conf"), lines).unwrap();
        let named = home.path().join("named");
        std::fs::write(&named, "NCCL_IB_TC=7").unwrap();
        let read = |file: &str| {
            let pairs = [
                ("HOME", home.path().to_str().unwrap()),
                ("NCCL_IB_PKEY", "2"),
                ("NCCL_CONF_FILE", file),
            ];
            let variables = Variables::from_pairs(pairs).with_nccl_files();
            let is_ours = |name: &&str| {
                variables.files().get(*name).is_none_or(|file| file.starts_with(&home))
            };
            ["NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_HCA", "NCCL_IB_PKEY", "RANK"].map(|name| {
                Some(name)
                    .filter(is_ours)
                    .and_then(|name| variables.text(name).unwrap())
                    .unwrap_or_default()
            })
        };
        assert_eq!(read(""), ["106", "", "=mlx5_0,mlx5_3", "2", ""]);
        assert_eq!(read(named.to_str().unwrap()), ["7", "", "", "2", ""]);
    }

    #[test]
    fn a_value_that_is_not_utf8_fails_only_when_read() {
        let mut variables = Variables::from_pairs([("RANK", "1")]);
        variables.values.insert("RINGWAY_TOKEN".into(), OsString::from_vec(b"secret\xff".into()));
        assert_eq!(variables.text("RANK"), Ok(Some("1".into())));
        let fault = variables.text("RINGWAY_TOKEN").unwrap_err();
        assert!(fault.text.starts_with("RINGWAY_TOKEN is not valid UTF-8"), "{fault}");
        assert!(!fault.text.contains("secret"));
    }
}
