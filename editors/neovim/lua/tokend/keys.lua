-- The keys that accept a suggestion. They are mapped only while one shows, so at all other times each does just what
-- the user made it do, whenever and however that was mapped.

local M = {}

local held -- { buffer, keys }: for each key our callback, and the mapping of that buffer which it hides

local function mapping_of(buffer, key)
  local function code(keys)
    return vim.api.nvim_replace_termcodes(keys, true, true, true)
  end
  for _, mapping in ipairs(vim.api.nvim_buf_get_keymap(buffer, "i")) do
    if code(mapping.lhs) == code(key) then
      return mapping
    end
  end
end

local function restore(buffer, mapping)
  local options = { callback = mapping.callback, desc = mapping.desc }
  for _, flag in ipairs({ "expr", "noremap", "nowait", "replace_keycodes", "script", "silent" }) do
    options[flag] = mapping[flag] == 1 or nil
  end
  vim.api.nvim_buf_set_keymap(buffer, "i", mapping.lhs, mapping.rhs or "", options)
end

function M.release()
  local taken = held
  held = nil
  for key, pair in pairs(taken and vim.api.nvim_buf_is_valid(taken.buffer) and taken.keys or {}) do
    if (mapping_of(taken.buffer, key) or {}).callback == pair.ours then -- unless it was mapped anew meanwhile
      vim.keymap.del("i", key, { buffer = taken.buffer })
      if pair.theirs then
        restore(taken.buffer, pair.theirs)
      end
    end
  end
end

-- `actions` has a function for each key, which returns whether it did anything.
function M.hold(buffer, actions)
  if held and held.buffer == buffer then
    return
  end
  M.release()
  held = { buffer = buffer, keys = {} }
  for key, action in pairs(actions) do
    local function ours()
      if not action() then -- keys typed in one burst have outdated the suggestion
        M.release()
        vim.api.nvim_feedkeys(vim.api.nvim_replace_termcodes(key, true, true, true), "im", false)
      end
    end
    held.keys[key] = { ours = ours, theirs = mapping_of(buffer, key) }
    vim.keymap.set("i", key, ours, { buffer = buffer, nowait = true, desc = "Accept tokend's suggestion" })
  end
end

return M
