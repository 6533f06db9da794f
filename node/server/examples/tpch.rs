//! Writes TPC-H's tables as `NAME.csv` and its query templates as `NUMBER.sql`, for the end-to-end tests.
//!
//! Usage: `tpch DIRECTORY SCALE`

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tpchgen::{csv, generators, q_and_a};

fn write_table(path: &Path, header: &str, mut rows: impl Iterator<Item = impl Display>) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "{header}")?;
    rows.try_for_each(|row| writeln!(file, "{row}"))?;
    Ok(file.flush()?)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let mut argument = || arguments.next().context("usage: tpch DIRECTORY SCALE");
    let (directory, scale) = (PathBuf::from(argument()?), argument()?.parse()?);
    macro_rules! write_tables {
        ($($name:literal: $generator:ident, $row:ident;)+) => {$(
            let rows = generators::$generator::new(scale, 1, 1);
            write_table(&directory.join(concat!($name, ".csv")), csv::$row::header(), rows.iter().map(csv::$row::new))?;
        )+};
    }
    write_tables! {
        "customer": CustomerGenerator, CustomerCsv;
        "lineitem": LineItemGenerator, LineItemCsv;
        "nation": NationGenerator, NationCsv;
        "orders": OrderGenerator, OrderCsv;
        "part": PartGenerator, PartCsv;
        "partsupp": PartSuppGenerator, PartSuppCsv;
        "region": RegionGenerator, RegionCsv;
        "supplier": SupplierGenerator, SupplierCsv;
    }
    for number in 1..=22 {
        fs::write(
            directory.join(format!("{number}.sql")),
            q_and_a::queries::query(number).context("a query is missing")?,
        )?;
    }
    Ok(())
}
