//! The programs of `benches/peers`, built before anything is timed.

use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

use crate::contender::Library;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");

pub struct Programs {
    peers: PathBuf,
    folder: TempDir,
}

impl Programs {
    pub fn build(libraries: &[Library], peers: &Path) -> Result<Self, String> {
        let peers = path::absolute(peers).map_err(|error| format!("--peers: {error}"))?;
        let programs = Self { peers, folder: TempDir::new().map_err(|error| error.to_string())? };
        for library in libraries.iter().rev() {
            match library {
                Library::Ringway => programs.build_ringway()?,
                Library::Gloo => drop(programs.installed("python")?),
                Library::Mpi => programs.build_mpi()?,
            }
        }
        Ok(programs)
    }

    pub fn ringway(&self) -> PathBuf {
        self.folder.path().join("ringway_collectives")
    }

    pub fn gloo(&self) -> PathBuf {
        Path::new(SOURCES).join("gloo_collectives.py")
    }

    pub fn mpi(&self) -> PathBuf {
        self.folder.path().join("mpi_collectives")
    }

    pub fn peer(&self, name: &str) -> PathBuf {
        self.peers.join("bin").join(name)
    }

    fn installed(&self, name: &str) -> Result<PathBuf, String> {
        let program = self.peer(name);
        if program.exists() {
            return Ok(program);
        }
        Err(format!(
            "{} is missing. Install the peers:\n  \
             micromamba create -p {} -c conda-forge pytorch-cpu openmpi\n\
             or leave them out with --contenders ringway",
            program.display(),
            self.peers.display()
        ))
    }

    fn build_ringway(&self) -> Result<(), String> {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--example", "ringway_collectives"]);
        let messages = output(cargo.arg("--message-format=json-render-diagnostics"))?;
        let executable = |line| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            Some(message["executable"].as_str()?.to_owned())
        };
        let built = messages.lines().find_map(executable).ok_or("cargo named no executable")?;
        // A copy, so that a build during the benchmark does not change what is measured.
        fs::copy(built, self.ringway()).map(drop).map_err(|error| error.to_string())
    }

    fn build_mpi(&self) -> Result<(), String> {
        let mut mpicc = Command::new(self.installed("mpicc")?);
        // conda's mpicc names conda's own compiler, which the package does not bring.
        mpicc.env("OMPI_CC", env::var_os("CC").unwrap_or("cc".into()));
        mpicc.args(["-O3", &format!("{SOURCES}/mpi_collectives.c"), "-o"]).arg(self.mpi());
        output(&mut mpicc).map(drop)
    }
}

fn output(command: &mut Command) -> Result<String, String> {
    match command.stderr(Stdio::inherit()).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(output) => Err(format!("{}: {command:?}", output.status)),
        Err(error) => Err(format!("{error}: {command:?}")),
    }
}
