-- Shows a rewrite as a diff in its buffer, with no change to the text.

local ghost = require("tokend.ghost")

local M = {}

local namespace = vim.api.nvim_create_namespace("tokend-preview")
local diff = (vim.text or {}).diff or vim.diff

-- `old` begins at row `first`. Returns a function that takes the diff away.
function M.show(buffer, first, old, new)
  local marks = {}
  local function mark(row, options)
    table.insert(marks, vim.api.nvim_buf_set_extmark(buffer, namespace, row, 0, options))
  end
  local hunks = diff(table.concat(old, "\n") .. "\n", table.concat(new, "\n") .. "\n", { result_type = "indices" })
  for _, hunk in ipairs(hunks) do
    local old_start, old_count, new_start, new_count = unpack(hunk)
    for index = old_start, old_start + old_count - 1 do
      mark(first + index - 1, { line_hl_group = "TokendRemoved" })
    end
    local added = {}
    for index = new_start, new_start + new_count - 1 do
      table.insert(added, { ghost.chunk(buffer, new[index] .. " ", "TokendAdded") })
    end
    local row = first + old_start + math.max(old_count, 1) - 2 -- the row that they follow
    mark(math.max(row, 0), { virt_lines = added, virt_lines_above = row < 0 })
    if row < 0 and buffer == vim.api.nvim_get_current_buf() and vim.fn.line("w0") == 1 then
      vim.fn.winrestview({ topfill = #added }) -- or they would be above the window's top
    end
  end
  return function()
    for _, id in ipairs(marks) do
      vim.api.nvim_buf_del_extmark(buffer, namespace, id)
    end
  end
end

return M
