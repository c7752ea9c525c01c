//! Downloads a public file from the Hugging Face hub, once.
//!
//! A plain request also works with mirrors, which may lack the headers that the `hf-hub` crate insists on.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, io, process};

use crate::Result;

/// Where the file `name` of `model` is on this host.
pub fn fetch(model: &str, name: &str) -> Result<PathBuf> {
    if !Path::new(model).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err("a name on the hub has the form OWNER/MODEL".into());
    }
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).ok_or("HOME is not set")?;
    let folder = cache.join("ringway-models").join(model);
    let path = folder.join(name);
    if path.exists() {
        return Ok(path);
    }

    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let url = format!("{}/{model}/resolve/main/{name}", hub.trim_end_matches('/'));
    eprintln!("fetching {url} into {}", folder.display());
    let client = ureq::builder().try_proxy_from_env(true).timeout_read(Duration::from_secs(300));
    let mut body = client.build().get(&url).call()?.into_reader();

    // An interrupted download must not pass for the file.
    fs::create_dir_all(&folder)?;
    let partial = folder.join(format!("{name}.{}.partial", process::id()));
    if let Err(error) = io::copy(&mut body, &mut File::create(&partial)?) {
        fs::remove_file(&partial)?;
        return Err(error.into());
    }
    fs::rename(&partial, &path)?;
    Ok(path)
}
