//! Reads a load's files, and packs their rows into Arrow appends.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use eddyline_api::client::Rows;
use eddyline_api::wire::Format;
use eddyline_api::{BadRows, Error, TableSpec};
use eddyline_formats::batch_bytes;
use eddyline_formats::decode::{self, Decoder, Input, ReadOptions};
use ring::digest::{self, SHA256};
use tempfile::NamedTempFile;

const APPEND_BYTES: u64 = 4 << 20;
/// The size limit for one row of text or one Arrow batch.
const MAX_UNIT_BYTES: u64 = 1 << 30;
const SHOWN_ERRORS: usize = 10;

pub struct Files {
    files: Vec<InputFile>,
    options: ReadOptions,
    /// A digest of the content of all the files, in order.
    pub digest: String,
}

struct InputFile {
    name: PathBuf,
    /// A temporary copy of the input, if the input is a pipe. A load reads its input several times, and a pipe can be
    /// read only once.
    copy: Option<NamedTempFile>,
}

pub fn digest(bytes: &[u8]) -> String {
    digest::digest(&SHA256, bytes).as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl InputFile {
    fn new(name: &PathBuf) -> io::Result<Self> {
        let mut pipe: Box<dyn Read> = match name.as_os_str() == "-" {
            true => Box::new(io::stdin()),
            false if name.metadata()?.is_file() => return Ok(Self { name: name.clone(), copy: None }),
            false => Box::new(File::open(name)?),
        };
        let mut copy = NamedTempFile::new()?;
        io::copy(&mut pipe, &mut copy)?;
        Ok(Self { name: name.clone(), copy: Some(copy) })
    }

    fn open(&self) -> io::Result<File> {
        File::open(self.copy.as_ref().map_or(self.name.as_path(), NamedTempFile::path))
    }

    fn source(&self) -> Result<Input, Error> {
        self.open().map(Input::File).map_err(Error::invalid_request)
    }

    fn digest(&self) -> io::Result<digest::Digest> {
        let (mut reader, mut context) =
            (BufReader::with_capacity(1 << 20, self.open()?), digest::Context::new(&SHA256));
        while let part @ [_, ..] = reader.fill_buf()? {
            context.update(part);
            let length = part.len();
            reader.consume(length);
        }
        Ok(context.finish())
    }
}

impl Files {
    pub fn open(names: &[PathBuf], options: ReadOptions) -> Result<Self> {
        let (mut files, mut digests) = (Vec::new(), Vec::new());
        for name in names {
            let context = || format!("cannot read {}", name.display());
            let file = InputFile::new(name).with_context(context)?;
            digests.extend_from_slice(file.digest().with_context(context)?.as_ref());
            files.push(file);
        }
        Ok(Self { files, options, digest: digest(&digests) })
    }

    pub fn infer(&self) -> Result<TableSpec> {
        Ok(decode::infer(self.files.iter().map(InputFile::source), &self.options, MAX_UNIT_BYTES)?)
    }

    /// Decodes all rows without sending them, to find any error that the load would hit.
    pub fn check(&self, spec: &TableSpec) -> Result<()> {
        self.decode(spec, u64::MAX, |_| Ok(()))
    }

    /// Each file's name and its first `count` rows. A file with an error yields fewer rows, or none; `decode` reports
    /// the error later.
    pub fn first_rows(&self, spec: &TableSpec, count: usize) -> impl Iterator<Item = (&Path, Vec<RecordBatch>)> {
        self.files
            .iter()
            .map(move |file| (file.name.as_path(), self.first_rows_of(file, spec, count).unwrap_or_default()))
    }

    fn first_rows_of(&self, file: &InputFile, spec: &TableSpec, count: usize) -> Result<Vec<RecordBatch>> {
        let mut options = self.options.clone();
        loop {
            let mut decoder = Decoder::new(file.source()?, &options, spec, BadRows::Error, MAX_UNIT_BYTES)?;
            let mut batches = Vec::new();
            let mut wanted = count;
            while wanted > 0
                && let Ok(Some((batch, _))) = decoder.next_batch()
            {
                let rows = batch.num_rows().min(wanted);
                batches.push(batch.slice(0, rows));
                wanted -= rows;
            }
            let Some(order) = decoder.learned_date_order() else { return Ok(batches) };
            options.date_order = Some(order);
        }
    }

    /// Decodes all files, and passes their rows to `send` as appends, skipping the first `skip` rows.
    pub fn decode(&self, spec: &TableSpec, skip: u64, send: impl FnMut(Rows) -> Result<()>) -> Result<()> {
        let mut packer = Packer { send, taken: skip, batches: Vec::new(), bytes: 0 };
        let mut first_row = 0;
        for file in &self.files {
            first_row = self
                .decode_file(file, spec, first_row, &mut packer)
                .with_context(|| file.name.display().to_string())?;
        }
        packer.flush()
    }

    /// Decodes one file into `packer`, and returns the number of the next file's first row. Rows are numbered across
    /// all files.
    fn decode_file(
        &self,
        file: &InputFile,
        spec: &TableSpec,
        first_row: u64,
        packer: &mut Packer<impl FnMut(Rows) -> Result<()>>,
    ) -> Result<u64> {
        let mut options = self.options.clone();
        loop {
            let (mut decoder, mut row) =
                (Decoder::new(file.source()?, &options, spec, BadRows::Error, MAX_UNIT_BYTES)?, first_row);
            let error = loop {
                match decoder.next_batch() {
                    Ok(_) if decoder.truncation().is_some() => {
                        anyhow::bail!("it has a truncate event, which a load cannot apply; post the events instead")
                    }
                    Ok(Some((batch, _))) => row = packer.add(row, &batch)?,
                    Ok(None) => return Ok(row),
                    Err(error) => break error,
                }
            };
            let Some(order) = decoder.learned_date_order() else {
                let others = error.row_errors.iter().take(SHOWN_ERRORS).skip(1).map(|other| format!("\n  {other}"));
                anyhow::bail!("{error}{}", others.collect::<String>());
            };
            options.date_order = Some(order);
        }
    }
}

/// Packs batches into appends of about `APPEND_BYTES`. Skips rows numbered below `taken`, which are already packed or
/// were stored by an earlier run.
struct Packer<F> {
    send: F,
    taken: u64,
    batches: Vec<RecordBatch>,
    bytes: u64,
}

impl<F: FnMut(Rows) -> Result<()>> Packer<F> {
    /// Adds a batch that starts at row number `first_row`, and returns the number of the row after it.
    fn add(&mut self, first_row: u64, batch: &RecordBatch) -> Result<u64> {
        let end = first_row + batch.num_rows() as u64;
        let row_bytes = batch_bytes(batch).div_ceil(batch.num_rows().max(1) as u64).max(1);
        while self.taken < end {
            let rows = (end - self.taken).min((2 * APPEND_BYTES).div_ceil(row_bytes));
            self.batches.push(batch.slice((self.taken - first_row) as usize, rows as usize));
            (self.taken, self.bytes) =
                (self.taken + rows, self.bytes + rows * row_bytes + 128 * batch.num_columns() as u64);
            if self.bytes >= APPEND_BYTES {
                self.flush()?;
            }
        }
        Ok(end)
    }

    fn flush(&mut self) -> Result<()> {
        let Some(first) = self.batches.first() else { return Ok(()) };
        let mut writer = StreamWriter::try_new(
            Vec::with_capacity(std::mem::take(&mut self.bytes) as usize + 4_096),
            first.schema_ref(),
        )?;
        self.batches.iter().try_for_each(|batch| writer.write(batch))?;
        let count = self.batches.drain(..).map(|batch| batch.num_rows() as u64).sum();
        (self.send)(Rows { format: Format::Arrow, body: writer.into_inner()?.into(), count })
    }
}
