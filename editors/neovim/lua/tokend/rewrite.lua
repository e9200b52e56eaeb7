-- Rewrites lines as an instruction says, at once or after a preview.

local documents = require("tokend.documents")
local preview = require("tokend.preview")
local server = require("tokend.server")

local M = {}

local namespace = vim.api.nvim_create_namespace("tokend-rewrite")
-- A set of { buffer, mark, old }. One that runs also has `cancel`, and one in preview has `new` and `hide`.
local rewrites = {}

-- Where the lines begin now; nil if their buffer is gone.
local function row_of(rewrite)
  if vim.api.nvim_buf_is_loaded(rewrite.buffer) then
    return vim.api.nvim_buf_get_extmark_by_id(rewrite.buffer, namespace, rewrite.mark, {})[1]
  end
end

local function label(rewrite, text)
  local row = row_of(rewrite)
  if row then
    local mark = { id = rewrite.mark, virt_text = { { text, "TokendWaiting" } } }
    vim.api.nvim_buf_set_extmark(rewrite.buffer, namespace, row, 0, mark)
  end
end

local function remove(rewrite)
  rewrites[rewrite] = nil
  if vim.api.nvim_buf_is_loaded(rewrite.buffer) then
    vim.api.nvim_buf_del_extmark(rewrite.buffer, namespace, rewrite.mark)
    if rewrite.hide then
      rewrite.hide()
    end
  end
end

local function is_unchanged(rewrite)
  local row = row_of(rewrite)
  local lines = row and vim.api.nvim_buf_get_lines(rewrite.buffer, row, row + #rewrite.old, false)
  return vim.deep_equal(rewrite.old, lines)
end

local function apply(rewrite)
  local row, unchanged = row_of(rewrite), is_unchanged(rewrite)
  remove(rewrite)
  if not unchanged then
    vim.fn.setreg('"', rewrite.new, "l")
    return server.report("the lines changed during the rewrite, so it is in the unnamed register instead")
  end
  vim.api.nvim_buf_set_lines(rewrite.buffer, row, row + #rewrite.old, false, rewrite.new)
end

local function offer(rewrite)
  if vim.deep_equal(rewrite.old, rewrite.new) then
    remove(rewrite)
    return server.report("the model left the lines as they are")
  end
  rewrite.hide = preview.show(rewrite.buffer, row_of(rewrite), rewrite.old, rewrite.new)
  label(rewrite, ":TokendApply or :TokendCancel")
end

function M.redraw()
  for rewrite in pairs(rewrites) do
    if not rewrite.new then
      label(rewrite, server.progress() or "rewriting...")
    end
  end
end

function M.is_waiting()
  return #vim.tbl_filter(function(rewrite)
    return not rewrite.new
  end, vim.tbl_keys(rewrites)) > 0
end

-- `first` and `last` count from 1, as in a command's range.
function M.start(first, last, instruction, with_preview)
  local buffer = vim.api.nvim_get_current_buf()
  local old = vim.api.nvim_buf_get_lines(buffer, first - 1, last, true)
  local text = table.concat(old, "\n") .. instruction
  if documents.as_utf8(text) ~= text then
    return server.report("only valid UTF-8 can be rewritten")
  end
  local document, failure = documents.sync(buffer)
  if not document then
    return server.report(failure)
  end

  local mark = vim.api.nvim_buf_set_extmark(buffer, namespace, first - 1, 0, {})
  local rewrite = { buffer = buffer, old = old, mark = mark }
  local params = { textDocument = document, range = documents.rows(first - 1, last), instruction = instruction }
  rewrite.cancel = server.request("tokend/rewrite", params, function(result, complaint)
    if not result then
      remove(rewrite)
      return complaint and server.report(complaint)
    end
    rewrite.new = result.text == "" and {} or vim.split(result.text:gsub("\n$", ""), "\n", { plain = true })
    if with_preview and is_unchanged(rewrite) then
      offer(rewrite)
    else
      apply(rewrite)
    end
  end)
  rewrites[rewrite] = true
  M.redraw()
end

-- Applies the previews of the current buffer.
function M.apply()
  local offered = vim.tbl_filter(function(rewrite)
    return rewrite.new and rewrite.buffer == vim.api.nvim_get_current_buf()
  end, vim.tbl_keys(rewrites))
  if #offered == 0 then
    server.report("there is no preview in this buffer; :TokendPreview makes one")
  end
  for _, rewrite in ipairs(offered) do
    apply(rewrite)
  end
end

function M.cancel()
  for rewrite in pairs(rewrites) do
    rewrite.cancel()
    remove(rewrite)
  end
end

return M
