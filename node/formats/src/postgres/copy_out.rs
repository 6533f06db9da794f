//! Writes the rows of `COPY … TO STDOUT`.

use super::{COPY_SIGNATURE, CopyFormat, Header, Layout};

impl CopyFormat {
    /// What comes before the first row.
    pub fn write_header<'a>(&self, names: impl ExactSizeIterator<Item = &'a str>, out: &mut Vec<u8>) {
        match (self.layout, self.header) {
            // No flags, and no extension.
            (Layout::Binary, _) => out.extend([COPY_SIGNATURE, &[0; 8]].concat()),
            (_, Header::None) => {}
            _ => self.write_row(names.map(|name| Some(name.as_bytes())), out),
        }
    }

    /// What comes after the last row.
    pub fn trailer(&self) -> &'static [u8] {
        if self.layout == Layout::Binary { &[0xFF; 2] } else { &[] }
    }

    /// `fields` are in the binary format for a binary COPY, and otherwise in the text format.
    pub fn write_row<'a>(&self, fields: impl ExactSizeIterator<Item = Option<&'a [u8]>>, out: &mut Vec<u8>) {
        if self.layout == Layout::Binary {
            out.extend((fields.len() as u16).to_be_bytes());
            return fields.for_each(|field| Self::write_binary_field(field, out));
        }
        for (position, field) in fields.enumerate() {
            out.extend((position > 0).then_some(self.delimiter));
            match field {
                None => out.extend(self.null.as_bytes()),
                Some(text) if self.layout == Layout::Csv => self.write_csv_field(text, out),
                Some(text) => self.write_text_field(text, out),
            }
        }
        out.push(b'\n');
    }

    /// A length, which is -1 for NULL, and the bytes. Arrays and the protocol's rows hold their values in this way too.
    pub fn write_binary_field(field: Option<&[u8]>, out: &mut Vec<u8>) {
        out.extend(field.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
        out.extend_from_slice(field.unwrap_or_default());
    }

    fn write_text_field(&self, text: &[u8], out: &mut Vec<u8>) {
        for &byte in text {
            match byte {
                0x08..=0x0D => out.extend([b'\\', b"btnvfr"[usize::from(byte - 0x08)]]),
                _ if byte == b'\\' || byte == self.delimiter => out.extend([b'\\', byte]),
                _ => out.push(byte),
            }
        }
    }

    fn write_csv_field(&self, text: &[u8], out: &mut Vec<u8>) {
        let is_special = |byte: &u8| [self.delimiter, self.quote, b'\n', b'\r'].contains(byte);
        if text != self.null.as_bytes() && text != b"\\." && !text.iter().any(is_special) {
            return out.extend_from_slice(text);
        }
        out.push(self.quote);
        for &byte in text {
            out.extend((byte == self.quote || byte == self.escape).then_some(self.escape));
            out.push(byte);
        }
        out.push(self.quote);
    }
}
