//! The tokenizer for text indexes and text search.

use twox_hash::XxHash64;

/// The Unicode version decides which characters are letters, and how they are lowercased. A text index built under
/// another version is ignored and rebuilt.
pub const UNICODE_VERSION: (u8, u8, u8) = char::UNICODE_VERSION;

/// Chinese and Japanese are written without spaces, so each of their characters is a token by itself.
fn stands_alone(character: char) -> bool {
    matches!(character, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}')
}

fn is_in_words(character: char) -> bool {
    // Combining accents, and the signs that join the letters of Indic scripts, count as part of a word.
    let is_mark = matches!(character, '\u{300}'..='\u{36f}')
        || (matches!(character, '\u{900}'..='\u{d7f}') && matches!(character as u32 & 0x7F, 0x3C | 0x4D));
    character.is_alphanumeric() || is_mark
}

/// Calls `visit` with each token, in lower case: a sequence of letters and digits, or one Chinese or Japanese
/// character. For example, `GET /a_b` gives `get`, `a` and `b`.
pub fn for_each(text: &str, mut visit: impl FnMut(&str)) {
    let mut token = String::new();
    let mut end = |token: &mut String| {
        if !token.is_empty() {
            visit(token);
            token.clear();
        }
    };
    for character in text.chars() {
        match character {
            _ if character.is_ascii_alphanumeric() => token.push(character.to_ascii_lowercase()),
            _ if character.is_ascii() || !is_in_words(character) => end(&mut token),
            _ if stands_alone(character) => {
                end(&mut token);
                token.push(character);
                end(&mut token);
            }
            // Final sigma and ordinary sigma share one capital letter, so they must match each other.
            'ς' => token.push('σ'),
            _ => token.extend(character.to_lowercase()),
        }
    }
    end(&mut token);
}

/// The 40-bit hash that an index stores for a token. Hashes can collide, so the rows that an index finds must be tested
/// again.
pub(crate) fn hash(token: &str) -> u64 {
    XxHash64::oneshot(0, token.as_bytes()) >> 24
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_are_found_in_any_script_and_case() {
        let mut tokens = Vec::new();
        super::for_each("GET /a_b?id=42 ÉCHEC—ΟΔΟΣ οδος cafe\u{301} हिन्दी 東京x", |token| {
            tokens.push(token.to_owned())
        });
        assert_eq!(
            tokens,
            ["get", "a", "b", "id", "42", "échec", "οδοσ", "οδοσ", "cafe\u{301}", "हिन्दी", "東", "京", "x"]
        );
    }
}
